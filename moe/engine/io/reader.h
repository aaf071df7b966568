// Reads from a model's files: in chunks, many at a time, the most urgent first, each from the drive that will finish it
// first, with bounded retries. Any thread may call it.
#pragma once

#include <mutex>

#include "engine/base/stats.h"
#include "engine/io/copy.h"
#include "engine/io/drive_meter.h"
#include "engine/io/index.h"
#include "engine/os/pages.h"

namespace moe {

enum class Priority : uint8_t {
    Demand,  // a layer is waiting
    Sweep,   // a prompt's next layer
    Guess,   // this and the next only keep a drive from idling
    Idle,
};

struct Urgency {
    Priority priority = Priority::Demand;
    uint64_t due = 0;  // within a priority, the lowest goes first
};

// Asked while a read is overdue, with the time waited. True gives the wait up, as does the reader's own deadline.
using Impatience = std::function<bool(uint64_t)>;

// One part on its way. The caller owns it and fills in the first block while it is not Busy.
struct Read {
    // Both run on the reader's threads. If one throws, the read fails with its message.
    struct Handler {
        // For a Read without blocks: takes bytes [at, at + size) of it.
        std::function<void(const Read&, uint64_t at, const uint8_t* data, size_t size)> write;
        // Runs once the bytes are whole, before the Read turns Ready. May be empty.
        std::function<void(const Read&)> finish;
    };

    int shard = 0;
    uint32_t lead = 0;  // the bytes of the first block that come before `offset`
    uint64_t offset = 0;
    uint64_t bytes = 0;
    uint8_t* blocks = nullptr;  // aligned memory that takes the whole blocks around the bytes
    const Handler* handler = nullptr;

    enum class State : uint8_t { Empty, Busy, Ready, Failed };
    std::atomic<State> state{State::Empty};

    // Sets the first four fields, and makes it Empty.
    void aim(const Shards& shards, int shard, uint64_t offset, uint64_t bytes);
    void aim(const Index& index, int layer, int expert, int part);
    uint8_t* data() const { return blocks ? blocks + lead : nullptr; }

private:
    friend class Reader;
    bool queued_ = false, wanted_ = false;
    int error_ = 0;  // an errno, or one of the reader's own below zero
    int in_flight_ = 0;
    uint64_t next_ = 0;  // the file offset of the first chunk not yet issued
    Urgency urgency_;
    Read *before_ = nullptr, *after_ = nullptr;
};

class Reader {
public:
    struct Options {
        Engine engine = Engine::Auto;
        int depth = 16;            // for each drive
        uint64_t chunk_bytes = 0;  // a multiple of every shard's alignment
        bool buffered = false;     // through the page cache, which is then emptied again
        bool handlers_work = false;
        std::vector<double> pace;
        std::vector<Mirror> mirrors;
        std::vector<std::shared_ptr<void>> memory;  // that holds the Reads' blocks

        Options() = default;
        Options(const Settings& settings, uint64_t longest_read, uint32_t alignment);
    };

    // Closing cancels every Read and waits a second at most. After it, nothing of the caller's is touched but
    // `Options::memory`, which lives on for as long as a drive may still write to it.
    struct Close {
        void operator()(Reader* reader) const;
    };
    using Owner = std::unique_ptr<Reader, Close>;
    static Owner open(Environment& environment, Shards shards, Options options, Stats& stats, Log log);

    // Queues a read that is not Busy, or makes one that is more urgent. It starts at the next kick().
    void want(Read& read, Urgency urgency);
    void kick();
    // Issues no more of it. It turns Empty once its chunks in flight are back, or Ready if those were the last.
    void cancel(Read& read);
    // Returns once it is not Busy. Throws an Error if the wait is given up.
    void await(const Read& read, const Impatience& impatient);
    // The same, and throws unless it is Ready.
    void require(const Read& read, const Impatience& impatient);

    // The bytes of it that have been asked of a drive.
    uint64_t progress(const Read& read);
    // The bytes of this priority that have not.
    uint64_t backlog(Priority priority) const { return queues_[int(priority)].bytes; }
    const char* engine() const { return drives_[0]->queue->engine(); }
    // Where the bytes lie that a handler is given to write.
    std::vector<std::shared_ptr<Pages>> bounce_buffers() const;

private:
    struct Drive;
    struct Chunk : Request {
        Drive* drive = nullptr;
        Read* read = nullptr;         // null once nobody waits for it
        uint64_t start = 0, end = 0;  // in the shard
        uint64_t at = 0;              // where `start` lies in the file
        uint8_t *memory = nullptr, *bounce = nullptr;
        uint64_t issued_at = 0;
        int failures = 0, interruptions = 0;
        bool delivering = false;  // its thread is using `read` without the lock
    };
    struct Drive {
        Drive(const Options& options, const Mirror* mirror);

        const Mirror* const mirror;  // null for one that holds shards
        bool dropped = false;
        DriveMeter meter;
        const std::shared_ptr<Pages> bounce;
        std::vector<Chunk> chunks;
        std::vector<Chunk*> idle;
        std::vector<Request*> batch;
        std::unique_ptr<ReadQueue> queue;
    };
    struct Queue {
        Read *first = nullptr, *last = nullptr;
        std::atomic<uint64_t> bytes{0};
    };

    Reader(Environment& environment, Shards shards, Options options, Stats& stats, Log log);
    Drive& add_drive(const Mirror* mirror);

    void link(Read& read);
    void unlink(Read& read);
    void settle(Read& read);

    bool has_room(const Drive& drive, Priority priority) const;
    void issue();
    bool issue_chunk(Read& read, uint64_t now);
    void aim(Chunk& chunk, uint64_t from);

    void complete(Chunk& chunk, int64_t result);
    bool retry(Chunk& chunk, int64_t result);
    int deliver(Chunk& chunk, std::unique_lock<std::mutex>& lock);
    void retire(Chunk& chunk, int error);

    void drop_stalled_mirrors();
    void drop_mirror(Drive& drive, const std::string& cause);
    bool close();
    std::string describe_failure(const Read& read);

    Environment& environment_;
    const Shards shards_;
    Options options_;
    Stats& stats_;
    const Log log_;
    const std::unique_ptr<Signal> settled_;

    std::mutex mutex_;
    Queue queues_[4];
    std::atomic<int> in_flight_{0}, delivering_{0};
    uint64_t busy_since_ = 0;
    bool warned_of_buffering_ = false, closed_ = false;
    std::string handler_error_;
    std::vector<Drive*> drive_of_shard_;
    std::vector<std::unique_ptr<Drive>> drives_;  // last, so that their threads end first
};

std::string describe_change(const File& file);

// Reads some bytes of one file, with the same deadline and retries, and leaves nothing in the page cache.
// Throws an Error.
std::string read_bytes(Environment& environment, const SharedFile& file, uint64_t offset, uint64_t bytes,
                       const Impatience& impatient = {});

}  // namespace moe
