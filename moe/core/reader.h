// Reads parts from the drive: in chunks, many at a time, the most urgent first, with bounded retries.
#pragma once

#include <condition_variable>
#include <mutex>

#include "core/drive.h"
#include "core/pages.h"
#include "core/shard.h"
#include "core/stats.h"

namespace moe {

enum class Priority : uint8_t {
    Demand,  // a layer is waiting
    Sweep,   // a prompt's next layer; fills the queue when no demand does
    Guess,   // only while no demand is outstanding, and never many at once
};

// One part on its way. The caller owns it and fills in the first block while it is not Busy.
struct Read {
    const Shard* shard = nullptr;
    uint64_t offset = 0;
    uint64_t bytes = 0;
    // Aligned memory that takes the whole blocks around the part. If null, the bytes go to the sink.
    uint8_t* blocks = nullptr;

    enum class State : uint8_t { Empty, Busy, Ready, Failed };
    std::atomic<State> state{State::Empty};
    int error = 0;  // an errno, or kChanged

    static constexpr int kChanged = -1;
    std::string describe_failure() const;
    uint8_t* data() const { return blocks ? blocks + offset % shard->alignment() : nullptr; }

private:
    friend class Reader;
    uint64_t next_ = 0;  // the file offset of the first chunk not yet issued
    Read *before_ = nullptr, *after_ = nullptr;
    int in_flight_ = 0;
    Priority priority_ = Priority::Demand;
    bool queued_ = false;
};

class Reader {
public:
    // Takes bytes [at, at + size) of a part, on any thread.
    using Sink = std::function<void(const Read&, uint64_t at, const uint8_t* data, size_t size)>;

    struct Options {
        int depth = 16;
        uint64_t chunk_bytes = 0;  // a multiple of every shard's alignment
        Sink sink;                 // leave empty if every Read has blocks
        // Runs on any thread once a Read's blocks are whole, before it turns Ready. May be empty.
        std::function<void(const Read&)> finish;
    };

    Reader(const DriveFactory& drive, Options options, Stats& stats, Log log);
    // Waits for the chunks in flight.
    ~Reader();

    // Queues a read that is not Busy, or raises the priority of one that is. It starts at the next kick().
    void want(Read& read, Priority priority);
    void kick();
    // Issues no more of it. It turns Empty once its chunks in flight are back, or Ready if those were the last.
    void cancel(Read& read);
    // The bytes of it that have been asked of the drive.
    uint64_t progress(const Read& read);
    // False if it is still Busy after the timeout. Any number of threads may wait.
    bool wait(const Read& read, uint64_t timeout_ns);
    // Cancels everything. False if the drive still holds a chunk after the timeout.
    bool stop(uint64_t timeout_ns);

    const char* engine() const { return drive_->name(); }

private:
    struct Chunk : Request {
        Read* read = nullptr;
        Priority priority = Priority::Demand;
        uint64_t start = 0;
        uint64_t end = 0;
        uint8_t* memory = nullptr;
        uint8_t* bounce = nullptr;
        int failures = 0;
        int interruptions = 0;
    };
    struct Queue {
        Read *first = nullptr, *last = nullptr;
    };

    void link(Read& read, Priority priority);
    void unlink(Read& read);
    Read* most_urgent() const;
    void issue();
    void aim(Chunk& chunk, uint64_t from);
    void complete(Chunk& chunk, int64_t result);
    bool retry(Chunk& chunk, int64_t result);
    void retire(Chunk& chunk, int error);
    void settle(Read& read);

    const Options options_;
    Stats& stats_;
    const Log log_;
    Pages bounce_;
    std::mutex mutex_;
    std::condition_variable settled_;
    Queue queues_[3];
    int in_flight_[3] = {};
    std::vector<Chunk> chunks_;
    std::vector<Chunk*> idle_;
    std::vector<Request*> batch_;
    uint64_t busy_since_ = 0;
    bool warned_of_buffering_ = false;
    std::unique_ptr<Drive> drive_;
};

// The chunk size that the settings ask for, in whole blocks.
uint64_t chunk_bytes(const Settings& settings, uint64_t largest_part, uint32_t alignment);

}  // namespace moe
