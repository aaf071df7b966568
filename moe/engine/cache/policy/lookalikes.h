// Remembers recent tokens' routes, and guesses a layer's next experts from what followed the earlier
// tokens that were routed most like the current one.
#pragma once

#include "engine/cache/policy/policy.h"

namespace moe {

class Lookalikes {
public:
    explicit Lookalikes(const Shape& shape);

    // Visits come in graph order. One that does not move on to a later layer starts a new batch, except in a pass.
    void record(const Visit& visit);
    // Writes each expert's chance of use per token, for the layer last recorded.
    void guess(float* chances);

private:
    static constexpr int kTokens = 1024;

    uint16_t* row(int layer, int rank) { return &history_[(size_t(layer) * top_k_ + rank) * kTokens]; }

    const int experts_, top_k_;
    const float fading_;
    std::vector<uint16_t> history_;  // [layer][rank][token % kTokens]
    std::vector<float> likeness_;    // of each token to the newest, over the layers just passed
    int64_t tokens_ = 0;
    int batch_tokens_ = 0;
    int layer_ = INT32_MAX;
};

}  // namespace moe
