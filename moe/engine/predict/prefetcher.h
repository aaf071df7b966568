// Decides what to read before a decode batch asks for it. It predicts on a thread of its own, from the newest input
// that it has been given, so a token never waits for it.
#pragma once

#include "engine/cache/cache.h"
#include "engine/predict/predictor.h"
#include "engine/predict/throttle.h"
#include "engine/predict/track_record.h"

namespace moe {

class Prefetcher {
public:
    // Sees the guesses from one and two layers before. With one, predictions are made in line, so that none is missed.
    using Observer = std::function<void(int layer, int ahead, int token, const std::vector<Guess>&)>;
    static constexpr int kObservedDepths = 2;

    // `share_of_cores` is the part of its time that predicting takes from the batches.
    Prefetcher(Environment& environment, const Index& index, const Settings& settings, Cache& cache, Stats& stats,
               double share_of_cores, Observer observer, Log log);
    ~Prefetcher() { stopping_ = true; }

    Predictor& predictor() { return predictor_; }

    // The rest is for the batch's thread.

    // Whether routed() would use this layer's input in a decode batch.
    bool wants_input(int layer) const;
    // `tokens` may be null.
    void begin_decode_batch(const int32_t* tokens, int count);
    // Call once the cache has taken the route. `input` is [tokens][width], or empty.
    void routed(const Visit& visit, const float* input, size_t count, const Impatience& impatient);
    void end_decode_batch(uint64_t elapsed_ns);

private:
    struct Task {
        int layer = -1, top_k = 0, tokens = 0;
        Cache::Moment made = 0;
        uint64_t token = 0;  // names it, if it is the batch's only one
        bool cpu_helps = false;
        std::vector<float> input;
    };
    struct Foreseen {
        Cache::Moment made = 0;
        int ahead = 0;
    };

    bool is_auto() const { return settings_.prefetch == Settings::kAutoPrefetch; }
    bool active() const { return !broken_ && (is_auto() ? throttle_.awake() : settings_.prefetch > 0); }
    bool incomplete(int layer) const { return stats_.resident[layer] < index_.layers[layer].experts; }

    uint64_t stall_ns() const { return stats_.wait_ns - stats_.cpu_wait_ns; }
    void check(const Visit& visit, const float* input, int width);
    uint64_t step();
    void work(const Task& task, const Impatience& impatient);
    void look_ahead(const Task& task, const Impatience& impatient);
    bool pays_to_go_on(int ahead);
    void predict(const Task& task, int ahead, bool fetch, const Impatience& impatient);
    void look_past_the_token(const Task& task);

    Environment& environment_;
    const Index& index_;
    const Settings& settings_;
    Cache& cache_;
    Stats& stats_;
    const double share_of_cores_;
    const Observer observer_;
    const Log log_;
    Predictor predictor_;
    TrackRecord record_;
    Throttle throttle_;
    std::atomic<bool> broken_{false}, stopping_{false};

    // The batch's.
    Throttle::Ledger ledger_;
    uint64_t batches_ = 0, stall_before_ = 0, copy_wait_before_ = 0, misses_before_ = 0, needed_before_ = 0;
    bool cpu_helped_ = false;  // in the last batch
    std::vector<int32_t> looked_up_;

    std::mutex mutex_;
    Task posted_;
    std::atomic<bool> is_posted_{false};

    // The worker's.
    Task taken_;
    std::vector<Foreseen> foreseen_;  // by layer
    std::vector<Cache::Prospect> prospects_;
    std::vector<int32_t> wanted_;
    std::vector<std::pair<float, Key>> ranked_;
    const std::unique_ptr<Worker> worker_;
};

}  // namespace moe
