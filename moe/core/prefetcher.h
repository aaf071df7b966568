// Decides what to read before it is asked for: predicted experts in decode, the next layer in a prompt.
#pragma once

#include <array>

#include "core/cache.h"
#include "core/predictor.h"
#include "core/trace_writer.h"

namespace moe {

// Turns predictions down while they cost more time than they save, and back up when they pay.
class Throttle {
public:
    // Totals since the start, over decode batches.
    struct Ledger {
        uint64_t batch_ns = 0, stall_ns = 0, predict_ns = 0;
        uint64_t missed_bytes = 0, useful_bytes = 0, wasted_bytes = 0;
    };

    bool awake() const { return asleep_for_ == 0; }
    // The chance that a guess needs to be worth a read.
    float threshold() const { return threshold_; }
    void after_batch(const Ledger& now);

private:
    Ledger reviewed_;
    int batches_ = 0;
    int asleep_for_ = 0, next_sleep_ = 1;
    float threshold_ = 0.5f;
};

class Prefetcher {
public:
    Prefetcher(const Index& index, const Settings& settings, Cache& cache, Stats& stats, TraceWriter* trace);

    Predictor& predictor() { return predictor_; }
    // Whether look_ahead() would use this layer's input in a decode batch.
    bool wants_input(int layer) const;

    void begin_batch();
    // Call before the cache takes the route. Scores the guesses that were made for it.
    void judge(const Visit& visit);
    // Call once the layer's own reads are under way. `input` is [tokens][width], or empty.
    void look_ahead(const Visit& visit, const std::vector<float>& input);
    void end_decode_batch(uint64_t elapsed_ns);

private:
    static constexpr int kBuckets = 16;
    static constexpr int kAutoDepth = 2;

    struct Tally {
        float right = 0, all = 0;
    };
    // How often guesses of absent experts came true, by depth and margin.
    using Record = std::array<std::array<Tally, kBuckets>, kAutoDepth>;
    struct Pending {
        int32_t expert;
        int depth, bucket;
    };

    int depth() const;
    bool incomplete(int layer) const { return stats_.resident[layer] < index_.layers[layer].experts; }
    void sweep_ahead(const Visit& visit);
    void predict(const Visit& visit, int depth, const std::vector<float>& input);
    float chance(int layer, const Pending& guess) const;

    const Index& index_;
    const Settings& settings_;
    Cache& cache_;
    Stats& stats_;
    TraceWriter* const trace_;
    Predictor predictor_;

    Record overall_ = {};
    std::vector<Record> by_layer_;
    std::vector<std::vector<Pending>> pending_;
    std::vector<uint32_t> prompt_uses_;  // by key
    std::vector<int32_t> wanted_;

    Throttle throttle_;
    Throttle::Ledger ledger_;
    uint64_t stall_before_ = 0, misses_before_ = 0;
};

}  // namespace moe
