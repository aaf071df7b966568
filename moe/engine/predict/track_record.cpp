#include "engine/predict/track_record.h"

#include <cmath>

namespace moe {
namespace {

constexpr float kBucketsPerDeviation = 8, kBucketOfCut = 4;
constexpr float kMemory = 512;      // guesses that a tally remembers
constexpr size_t kMostOpen = 4096;  // for a layer that is never routed

}  // namespace

int TrackRecord::bucket_of_margin(float margin) {
    return int(std::clamp(margin * kBucketsPerDeviation + kBucketOfCut, 0.f, kBuckets - 1.f));
}

int TrackRecord::bucket_of_heat(float heat) {
    return int(std::clamp(heat * kBuckets, 0.f, kBuckets - 1.f));
}

void TrackRecord::Tally::add(bool is_right) {
    right = right * (1 - 1 / kMemory) + is_right;
    all = all * (1 - 1 / kMemory) + 1;
}

// A layer's own record refines that of all layers, which refines a first belief.
float TrackRecord::note(int layer, const Claim& claim) {
    const std::lock_guard lock(mutex_);
    OfLayer& own = layers_[layer];
    if (claim.made >= own.judged_at && own.open.size() < kMostOpen) own.open.push_back(claim);
    const float belief = claim.ahead ? 1 / (1 + std::exp((kBucketOfCut + 1 - claim.bucket) / 2)) : 0;
    return tally(own.table, claim).refine(tally(overall_, claim).refine(belief));
}

void TrackRecord::judge(const Visit& visit, uint64_t moment) {
    const std::lock_guard lock(mutex_);
    OfLayer& own = layers_[visit.layer];
    own.judged_at = moment;
    if (visit.prompt) own.open.clear();
    const int32_t* end = visit.ids + visit.tokens * visit.top_k;
    for (const Claim& claim : own.open) {
        const bool right = std::find(visit.ids, end, claim.expert) != end;
        if (claim.chosen) precision_[claim.ahead].add(right);
        if (!claim.absent) continue;
        tally(overall_, claim).add(right);
        tally(own.table, claim).add(right);
    }
    own.open.clear();
}

float TrackRecord::precision(int ahead) {
    const std::lock_guard lock(mutex_);
    return precision_[ahead].refine(0.5f);
}

}  // namespace moe
