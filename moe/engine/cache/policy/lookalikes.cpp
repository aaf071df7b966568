#include "engine/cache/policy/lookalikes.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "engine/base/numbers.h"
#include "engine/base/vectorized.h"

namespace moe {
namespace {

constexpr uint16_t kNone = UINT16_MAX;
constexpr int kNeighbours = 32;
constexpr int kFollowers = 8;
constexpr float kFollowerFading = 0.8f;
constexpr float kLikenessHalfLife = 0.3f;  // as a share of the layers
constexpr int kMostRanks = 16;             // the comparison is quadratic in this

template <int kTokens>
void compare(const uint16_t* rows, int ranks, int newest, float fading, float* likeness, int32_t* best) {
    uint16_t shared[kTokens] = {};
    for (int i = 0; i < ranks; ++i) {
        const uint16_t expert = rows[i * kTokens + newest];
        for (int rank = 0; rank < ranks && expert != kNone; ++rank) {
            for (int token = 0; token < kTokens; ++token) shared[token] += rows[rank * kTokens + token] == expert;
        }
    }
    // The small term keeps denormals away.
    for (int token = 0; token < kTokens; ++token) likeness[token] = likeness[token] * fading + shared[token] + 1e-3f;
    likeness[newest] = 0;

    // The best token of each residue class stands in for a sort. Positive floats order as integers,
    // which leaves their low bits free to carry the token.
    int32_t bits[kTokens];
    memcpy(bits, likeness, sizeof bits);
    std::fill_n(best, kNeighbours, 0);
    for (int first = 0; first < kTokens; first += kNeighbours) {
        for (int i = 0; i < kNeighbours; ++i) best[i] = std::max(best[i], (bits[first + i] & -kTokens) | (first + i));
    }
    for (int i = 0; i < kNeighbours; ++i) best[i] %= kTokens;
}

}  // namespace

Lookalikes::Lookalikes(const Shape& shape)
    : experts_(shape.experts),
      top_k_(std::clamp(shape.top_k, 1, kMostRanks)),
      fading_(std::exp2(-1 / (kLikenessHalfLife * shape.layers()))),
      history_(size_t(shape.layers()) * top_k_ * kTokens, kNone),
      likeness_(kTokens) {}

void Lookalikes::record(const Visit& visit) {
    if (visit.pass ? visit.pass->opens : visit.layer <= layer_) {
        batch_tokens_ = visit.pass ? visit.pass->opens : std::max(1, visit.tokens);
        tokens_ += batch_tokens_;
        // What resembled the previous token is followed by what should resemble this one.
        std::rotate(likeness_.begin(), likeness_.end() - batch_tokens_ % kTokens, likeness_.end());
    }
    layer_ = visit.layer;
    // A prompt's last layer sees only its final tokens.
    const int later = visit.pass ? visit.pass->later : 0, rows = visit.pass ? visit.tokens : batch_tokens_;
    if (tokens_ < later + rows) tokens_ = later + rows;  // whatever a caller says of its pass
    for (int back = 0; back < std::min(rows, kTokens - later); ++back) {
        for (int rank = 0; rank < top_k_; ++rank) {
            const bool given = back < visit.tokens && rank < visit.top_k;
            row(layer_, rank)[(tokens_ - 1 - later - back) % kTokens] =
                given ? visit.ids[(visit.tokens - 1 - back) * visit.top_k + rank] : kNone;
        }
    }
}

void Lookalikes::guess(float* chances) {
    const int newest = (tokens_ - 1) % kTokens;
    const uint16_t* rows = row(layer_, 0);
    int32_t neighbours[kNeighbours];
    vectorized<compare<kTokens>>(rows, top_k_, newest, fading_, likeness_.data(), neighbours);

    float least = INFINITY, total = 1e-9f;
    for (int token : neighbours) least = std::min(least, likeness_[token]);
    std::fill_n(chances, experts_, 0.f);
    for (int token : neighbours) {
        const int distance = (newest - token + kTokens) % kTokens;
        if (distance >= tokens_) continue;
        float weight = (likeness_[token] - 0.95f * least) * (likeness_[token] - 0.95f * least);
        for (int step = 1; step <= std::min(kFollowers, distance); ++step, weight *= kFollowerFading) {
            total += weight;
            for (int rank = 0; rank < top_k_; ++rank) {
                const uint16_t expert = rows[rank * kTokens + (token + step) % kTokens];
                if (expert != kNone) chances[expert] += weight;
            }
        }
    }
    for (int expert = 0; expert < experts_; ++expert) chances[expert] /= total;
}

}  // namespace moe
