// One model's streaming: what happens in a batch, from the router's ids to pinned slots.
//
// Batches take turns, so contexts may share a streamer. Within a batch nothing throws: the first
// error is kept, every later id becomes -1, and end_batch() reports it.
#pragma once

#include "core/caretaker.h"
#include "core/prefetcher.h"
#include "core/stand_in.h"

namespace moe {

class Streamer {
public:
    struct Batch {
        int tokens = 0;
        bool dry = false;             // a warm-up: kernels run, and no expert is read
        Cache::Impatience cancelled;  // may be empty
    };
    // The predictor's input for one layer.
    struct Input {
        const float* values = nullptr;
        size_t count = 0;
    };

    Streamer(Settings settings, Index index, Layout layout, Stores stores, const DriveFactory& drive, Log log);

    void begin_batch(Batch batch);
    // The error, or nothing.
    std::string end_batch();

    bool wants_input(int layer) const { return !visit_.prompt && !batch_.dry && prefetcher_.wants_input(layer); }
    // `ids` has a row of top_k for each token, `stride` bytes apart.
    void route(int layer, const void* ids, size_t stride, int top_k, int tokens, Input input);
    // The same, choosing the ids with stand-ins from [tokens][experts] scores.
    void choose(int layer, StandIns::Scores scores, int top_k, int tokens, Input input, int32_t* chosen);
    int passes() const { return passes_; }
    void look_ahead();

    // Returns the route's ids, with -1 for those to be left zero.
    const int32_t* pin(int pass, int part);
    const Lease& lease() const { return *lease_; }
    // A host slot's part, or zeros after an error. Any number of threads may call it.
    const uint8_t* wait(int position, int part);
    // Pins, waits for the first `parts` parts, and writes each id's slot within its bank.
    void remap(int pass, int part, int parts, int32_t* slots);
    bool stalled(int layer) const { return stalled_[layer]; }

    // The server is healthy, so the hot set may be read.
    void ready();
    // Ends background work and saves the hot set. False if the drive still holds reads: then do not destroy this.
    bool stop();

    const Settings& settings() const { return settings_; }
    const Index& index() const { return index_; }
    Stats& stats() { return stats_; }
    Report report() const;
    // Call between batches.
    void describe_router(int layer, Predictor::Source source);

private:
    void take_route(int layer, int top_k, int tokens, Input input);
    void fail(const std::string& message);
    void wait_for_parts(int part, int parts);

    const Settings settings_;
    const Index index_;
    const Layout layout_;
    const Log log_;
    Stats stats_;
    Cache cache_;
    const std::unique_ptr<TraceWriter> trace_;
    Prefetcher prefetcher_;
    StandIns stand_ins_;
    const Pages zeros_;
    const Cache::Impatience impatient_;

    std::mutex turn_;
    Batch batch_;
    uint64_t batch_start_ = 0;
    Visit visit_;
    std::vector<int32_t> ids_, slot_of_expert_;
    std::vector<float> input_;
    std::vector<uint8_t> at_hand_, stalled_;
    const Lease no_lease_;
    const Lease* lease_ = &no_lease_;
    int passes_ = 1;
    bool looked_ahead_ = true;

    std::atomic<bool> failed_{false}, timing_wait_{false};
    std::mutex error_mutex_;
    std::string error_;

    Caretaker caretaker_;
};

// Everything but the device, which only the caller knows.
Report describe(const Index& index, const Layout& layout, const Settings& settings, const char* engine,
                const Stats& stats);

}  // namespace moe
