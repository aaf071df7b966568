#include "engine/predict/throttle.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr int kBatchesPerReview = 16;
constexpr int kLongestSleep = 32;  // in reviews
constexpr float kLowestThreshold = 0.4f, kHighestThreshold = 0.9f, kThresholdStep = 0.1f;
constexpr double kNegligibleStall = 0.01;

}  // namespace

void Throttle::after_batch(const Ledger& now) {
    if (++batches_ % kBatchesPerReview != 0) return;
    const Ledger before = std::exchange(reviewed_, now);
    const double stall = now.stall_ns - before.stall_ns, elapsed = now.batch_ns - before.batch_ns;
    if (!awake()) {
        if (asleep_for_ > 1 || stall > kNegligibleStall * elapsed) --asleep_for_;
        return;
    }
    // A byte read early saves what a missed byte stalls. A wasted one delays other reads and evicts an expert.
    const double useful = now.useful_bytes - before.useful_bytes, wasted = now.wasted_bytes - before.wasted_bytes;
    const double missed = now.missed_bytes - before.missed_bytes;
    const double stall_per_byte = std::clamp(stall / std::max(1.0, missed), 0.05, 10.0);  // a bus, and a hard disk
    const double gain = (useful - wasted) * stall_per_byte - (now.cost_ns - before.cost_ns);
    if (gain > 0) {
        if (useful > 3 * wasted) threshold_ = std::max(kLowestThreshold, threshold_ - kThresholdStep);
        next_sleep_ = 1;
    } else if (wasted > useful / 2 && threshold_ + kThresholdStep / 2 < kHighestThreshold) {
        threshold_ = threshold_ + kThresholdStep;
    } else {
        asleep_for_ = next_sleep_;
        next_sleep_ = std::min(kLongestSleep, 2 * next_sleep_);
    }
}

}  // namespace moe
