// How often guesses have come true. Any thread may call it.
#pragma once

#include <array>
#include <mutex>

#include "engine/cache/policy/policy.h"

namespace moe {

class TrackRecord {
public:
    static constexpr int kMostAhead = 16;
    static constexpr int kBuckets = 16;

    struct Claim {
        int32_t expert;
        int ahead;    // in layers, or 0 for a guess from the policy's forecast
        int bucket;   // of its confidence
        bool chosen;  // among the top k
        bool absent;  // from the slots
        uint64_t made;
        bool in_ram = false;  // those that only the drive has are colder, and have a record of their own
    };

    explicit TrackRecord(int layers) : layers_(layers) {}

    static int bucket_of_margin(float margin);
    static int bucket_of_heat(float heat);

    // Notes a guess, and returns the chance that an absent expert guessed like this is used.
    float note(int layer, const Claim& claim);
    // Scores the claims that were made for this route, which is the cache's `moment`th.
    void judge(const Visit& visit, uint64_t moment);
    // The share of the top k that is right, from this many layers before. It starts low.
    float precision(int ahead);

private:
    struct Tally {
        float right = 0, all = 0;

        void add(bool is_right);
        float refine(float belief) const { return (right + 8 * belief) / (all + 8); }
    };
    using Table = std::array<std::array<Tally, 2 * kBuckets>, 1 + kMostAhead>;
    static Tally& tally(Table& table, const Claim& claim) {
        return table[claim.ahead][claim.in_ram * kBuckets + claim.bucket];
    }
    struct OfLayer {
        Table table = {};
        std::vector<Claim> open;
        uint64_t judged_at = 0;
    };

    std::mutex mutex_;
    Table overall_ = {};
    std::array<Tally, 1 + kMostAhead> precision_ = {};
    std::vector<OfLayer> layers_;
};

}  // namespace moe
