#include "core/prefetcher.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

namespace moe {
namespace {

constexpr int kBatchesPerReview = 16;
constexpr int kLongestSleep = 32;  // in reviews
constexpr float kLowestThreshold = 0.4f, kHighestThreshold = 0.9f, kThresholdStep = 0.1f;
constexpr double kExposedPrediction = 0.5;  // other threads, or the GPU, compute meanwhile
constexpr double kNegligibleStall = 0.01;
constexpr float kBucketsPerDeviation = 8, kBucketOfCut = 4;
constexpr float kMemory = 512;  // guesses that a tally remembers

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
    const double stall_per_byte = std::max(0.1, stall / std::max(1.0, missed));  // no drive passes 10 GB/s
    const double gain = (useful - wasted) * stall_per_byte - kExposedPrediction * (now.predict_ns - before.predict_ns);
    if (gain > 0) {
        if (useful > 3 * wasted) threshold_ = std::max(kLowestThreshold, threshold_ - kThresholdStep);
        next_sleep_ = 1;
    } else if (wasted > useful / 2 && threshold_ + kThresholdStep / 2 < kHighestThreshold) {
        threshold_ += kThresholdStep;
    } else {
        asleep_for_ = next_sleep_;
        next_sleep_ = std::min(kLongestSleep, 2 * next_sleep_);
    }
}

Prefetcher::Prefetcher(const Index& index, const Settings& settings, Cache& cache, Stats& stats, TraceWriter* trace)
    : index_(index),
      settings_(settings),
      cache_(cache),
      stats_(stats),
      trace_(trace),
      predictor_(int(index.layers.size())),
      by_layer_(index.layers.size()),
      pending_(index.layers.size()),
      prompt_uses_(cache.directory().shape().keys()) {}

int Prefetcher::depth() const {
    return settings_.prefetch != Settings::kAutoPrefetch ? settings_.prefetch : throttle_.awake() ? kAutoDepth : 0;
}

bool Prefetcher::wants_input(int layer) const {
    return (trace_ || depth() > 0) && predictor_.knows(layer) && layer + 1 < int(index_.layers.size());
}

void Prefetcher::begin_batch() {
    stall_before_ = stats_.wait_ns;
    misses_before_ = stats_.misses;
}

void Prefetcher::end_decode_batch(uint64_t elapsed_ns) {
    ledger_.batch_ns += elapsed_ns;
    ledger_.stall_ns += stats_.wait_ns - stall_before_;
    ledger_.missed_bytes += (stats_.misses - misses_before_) * index_.layers[0].expert_bytes();
    ledger_.useful_bytes = cache_.earnings().useful;
    ledger_.wasted_bytes = cache_.earnings().wasted;
    throttle_.after_batch(ledger_);
}

void Prefetcher::judge(const Visit& visit) {
    const int32_t* end = visit.ids + visit.tokens * visit.top_k;
    for (const Pending& guess : pending_[visit.layer]) {
        const bool right = std::find(visit.ids, end, guess.expert) != end;
        for (Record* record : {&overall_, &by_layer_[visit.layer]}) {
            Tally& tally = (*record)[guess.depth - 1][guess.bucket];
            tally = {tally.right * (1 - 1 / kMemory) + right, tally.all * (1 - 1 / kMemory) + 1};
        }
    }
    pending_[visit.layer].clear();
    for (const int32_t* id = visit.ids; visit.prompt && id != end; ++id) {
        if (*id >= 0) ++prompt_uses_[visit.layer * index_.experts + *id];
    }
}

// A layer's own record refines that of all layers, which refines a first belief.
float Prefetcher::chance(int layer, const Pending& guess) const {
    float estimate = 1 / (1 + std::exp((kBucketOfCut + 1 - guess.bucket) / 2));
    for (const Record* record : {&overall_, &by_layer_[layer]}) {
        const Tally& tally = (*record)[guess.depth - 1][guess.bucket];
        estimate = (tally.right + 8 * estimate) / (tally.all + 8);
    }
    return estimate;
}

void Prefetcher::look_ahead(const Visit& visit, const std::vector<float>& input) {
    if (visit.prompt) return sweep_ahead(visit);
    if (input.empty()) return;
    const uint64_t start = now_ns();
    for (int ahead = 1; ahead <= std::max(depth(), trace_ ? TraceWriter::kDepths : 0); ++ahead) {
        const int target = visit.layer + ahead;
        if (predictor_.knows(target) && (trace_ || incomplete(target))) predict(visit, ahead, input);
    }
    ledger_.predict_ns += now_ns() - start;
}

void Prefetcher::predict(const Visit& visit, int ahead, const std::vector<float>& input) {
    const int target = visit.layer + ahead, width = int(input.size()) / visit.tokens;
    wanted_.clear();
    for (int token = 0; token < visit.tokens; ++token) {
        const auto& guesses = predictor_.guess(visit.layer, target, &input[token * width], width, visit.top_k);
        if (trace_) trace_->predicted(target, ahead, token, guesses);
        for (int rank = 0; rank < int(guesses.size()) && ahead <= depth(); ++rank) {
            const Guess& guess = guesses[rank];
            if (settings_.prefetch != Settings::kAutoPrefetch) {
                if (rank < visit.top_k) wanted_.push_back(guess.expert);
            } else if (!cache_.holds(target, guess.expert)) {
                const float bucket =
                    std::clamp(guess.margin * kBucketsPerDeviation + kBucketOfCut, 0.f, kBuckets - 1.f);
                const Pending& noted = pending_[target].emplace_back(Pending{guess.expert, ahead, int(bucket)});
                // A guess from further back gets a second look, with a better input, one layer on.
                if (chance(target, noted) > throttle_.threshold() + 0.2f * (ahead - 1)) wanted_.push_back(guess.expert);
            }
        }
    }
    cache_.prefetch(target, wanted_.data(), wanted_.size(), Cache::Reason::Guess);
}

// These reads use time in which the drive would idle, and those not started when the route is known are dropped.
void Prefetcher::sweep_ahead(const Visit& visit) {
    const int target = visit.layer + 1;
    const bool dense = int(cache_.routed().size()) * 2 >= index_.layers[visit.layer].experts &&
                       visit.tokens * visit.top_k >= 4 * index_.experts;
    if (!settings_.overlap || !dense || target == int(index_.layers.size())) return;
    // Upstream runs the last layer only for the tokens whose logits are wanted.
    if (target + 1 == int(index_.layers.size())) return;

    const Shape& shape = cache_.directory().shape();
    wanted_.clear();
    for (int expert = 0; expert < index_.layers[target].experts; ++expert) {
        if (!cache_.holds(target, expert)) wanted_.push_back(expert);
    }
    const uint32_t* uses = &prompt_uses_[shape.key(target, 0)];
    std::sort(wanted_.begin(), wanted_.end(),
              [&](int a, int b) { return std::pair(uses[b], a) < std::pair(uses[a], b); });
    const size_t window = shape.capacity[shape.bank_of_layer[target]] / 4;
    cache_.prefetch(target, wanted_.data(), std::min(wanted_.size(), window), Cache::Reason::Sweep);
}

}  // namespace moe
