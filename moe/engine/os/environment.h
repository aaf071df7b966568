// The one seam between pymoe and the machine: files, reads, the clock and threads.
// platform/ has the real one, and the tests' twin runs all four in virtual time.
#pragma once

#include <memory>

#include "engine/base/settings.h"
#include "engine/os/memory.h"

namespace moe {

// A file, held open so that a rename or a new download cannot change what is read. Any thread may use it.
class File {
public:
    // As it was when it was opened.
    struct Facts {
        std::string path;
        uint64_t size = 0, modified_ns = 0, device = 0, inode = 0;
        uint32_t alignment = 4096;  // direct reads start, end and land on multiples of this
        bool in_memory = false;     // on tmpfs, where a read is a copy by the CPU
        bool has_writer = false;    // known only on Windows, where nothing else would show its writes in time
    };
    struct Hole {
        uint64_t start, end;
    };

    virtual ~File() = default;

    const Facts& facts() const { return facts_; }
    const std::string& path() const { return facts_.path; }
    uint64_t size() const { return facts_.size; }
    uint32_t alignment() const { return facts_.alignment; }

    virtual bool unchanged() const = 0;
    // Whether a direct read of these bytes stays out of the page cache.
    virtual bool direct(uint64_t offset, uint64_t bytes) const = 0;
    // For filesystems that accept O_DIRECT at open and refuse it at a read.
    virtual void give_up_direct() const = 0;
    virtual void drop_from_page_cache(uint64_t offset, uint64_t bytes) const = 0;
    // Blocks for as long as the drive does. Fewer bytes come back only at the file's end. Throws an Error.
    virtual std::string read(uint64_t offset, uint64_t bytes) const = 0;
    // What has never been written, or is stored as nothing, as far as the filesystem tells.
    virtual std::vector<Hole> holes() const = 0;
    // By this a library can open the very same file, whatever has its path by now.
    virtual std::string lasting_name() const = 0;

protected:
    Facts facts_;
};
using SharedFile = std::shared_ptr<const File>;

// A file that is written from start to end. Every call throws an Error that names it and the cause.
class Output {
public:
    virtual ~Output() = default;
    virtual void append(std::string_view bytes) = 0;
    // Returns once the bytes are on the drive.
    virtual void sync() = 0;
    // The same, for less: a power cut may still lose them.
    virtual void write_out() = 0;
};

// A private file on the drive, for a library to write and read. It goes with this object, or with the process.
class Scratch {
public:
    virtual ~Scratch() = default;
    virtual std::string name() const = 0;
};

struct FileStatus {
    bool regular = false, folder = false;
    uint64_t size = 0, modified_ns = 0, device = 0, inode = 0;
};

// Owned by the caller, who leaves it alone from submit() until its completion.
struct Request {
    const File* file = nullptr;
    bool direct = false;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    uint8_t* into = nullptr;
    uint64_t due_ns = 0;  // a paced queue's own
};

// The reads of one drive. Nothing may be in flight when it is destroyed.
class ReadQueue {
public:
    // Gets the bytes read, which may be fewer than asked, or -errno. Runs on a thread of the queue's and may submit
    // more. It must not throw.
    using Completion = std::function<void(Request&, int64_t result)>;

    struct Options {
        Engine engine = Engine::Auto;
        int depth = 1;
        int completers = 1;  // completions that should be able to run at once
        Log log;
    };

    virtual ~ReadQueue() = default;
    // Never blocks on the drive and never calls the completion itself. Callers take turns.
    virtual void submit(Request* const* requests, size_t count) = 0;
    virtual const char* engine() const = 0;
};

// Lets threads sleep until a condition holds.
class Signal {
public:
    static constexpr uint64_t kShortSpinNs = 200'000;

    virtual ~Signal() = default;
    // Call after making a condition true.
    virtual void notify() = 0;
    // False after the timeout. `holds` reads only atomics. For the first `spin_ns` the thread stays awake. Beyond
    // kShortSpinNs it offers its core to others meanwhile, and a busy one keeps that for milliseconds.
    virtual bool wait(const std::function<bool()>& holds, uint64_t timeout_ns, uint64_t spin_ns) = 0;
};

// A background thread that repeats a step. Destroying it waits for the step that is running.
class Worker {
public:
    // Returns the time until it is to run again. It must not throw.
    using Step = std::function<uint64_t()>;
    static constexpr uint64_t kUntilWoken = UINT64_MAX;

    virtual ~Worker() = default;
    // Has the step run soon, and once more if it is running.
    virtual void wake() = 0;
};

class Environment {
public:
    virtual ~Environment() = default;

    // Those that fail throw an Error that names the file and the cause.
    virtual std::optional<FileStatus> status(const std::string& path) = 0;
    bool exists(const std::string& path) { return status(path).has_value(); }
    // The names in a folder, of which there are none if it is missing.
    virtual std::vector<std::string> list(const std::string& folder) = 0;
    virtual std::string absolute(const std::string& path) = 0;
    virtual SharedFile open(const std::string& path) = 0;
    // For a file that has checksums and is never rewritten, so that a new time is no change.
    virtual SharedFile open_sealed(const std::string& path) = 0;
    // Keeps the first `kept` bytes of what is there.
    virtual std::unique_ptr<Output> create(const std::string& path, uint64_t kept) = 0;
    // A new file that only this user can read, as are the last two folders above it if they must be made.
    virtual std::unique_ptr<Output> create_private(const std::string& path) = 0;
    virtual std::unique_ptr<Scratch> make_scratch() = 0;
    // False if the file is missing.
    virtual bool set_modified(const std::string& path, uint64_t date_ns) = 0;
    // Makes the folder too. A reader finds the old file or the new one, whole.
    virtual void replace(const std::string& path, std::string_view content) = 0;
    virtual void rename(const std::string& from, const std::string& to) = 0;
    // A file or an empty folder, if it is there.
    virtual void remove(const std::string& path) = 0;
    // Where things are kept between runs. Empty if the user has no such place.
    virtual std::string cache_folder() = 0;

    virtual std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options, ReadQueue::Completion) = 0;

    virtual uint64_t now_ns() = 0;
    // By the calendar, which files' times follow.
    virtual uint64_t date_ns() = 0;
    virtual void sleep_until(uint64_t ns) = 0;

    virtual HostMemory memory() = 0;
    virtual int cores() = 0;
    virtual uint64_t random_seed() = 0;
    virtual std::unique_ptr<Signal> make_signal() = 0;
    // The step first runs at once.
    virtual std::unique_ptr<Worker> start_worker(const char* name, Worker::Step step) = 0;
    // Takes what cannot be freed, because a drive has yet to answer a read of its.
    virtual void keep_forever(std::shared_ptr<void> object) = 0;
};

// Adds the time until its end to a counter.
template <class Counter>
class Stopwatch {
public:
    Stopwatch(Environment& environment, Counter& total) : environment_(environment), total_(total) {}
    ~Stopwatch() { total_ += environment_.now_ns() - start_; }

private:
    Environment& environment_;
    Counter& total_;
    const uint64_t start_ = environment_.now_ns();
};

}  // namespace moe
