// Turns predictions down while they cost more time than they save, and back up when they pay.
#pragma once

#include <atomic>
#include <cstdint>

namespace moe {

class Throttle {
public:
    // Totals since the start, over decode batches.
    struct Ledger {
        uint64_t batch_ns = 0, stall_ns = 0;
        uint64_t cost_ns = 0;  // what predicting took from the batches
        uint64_t missed_bytes = 0, useful_bytes = 0, wasted_bytes = 0;
    };

    // Any thread may ask these two.
    bool awake() const { return asleep_for_ == 0; }
    // The chance that a guess needs to be worth a read.
    float threshold() const { return threshold_; }

    void after_batch(const Ledger& now);

private:
    Ledger reviewed_;
    int batches_ = 0, next_sleep_ = 1;
    std::atomic<int> asleep_for_{0};
    std::atomic<float> threshold_{0.5f};
};

}  // namespace moe
