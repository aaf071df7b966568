#include "engine/predict/substitution.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moe {
namespace {

// The error that a substitute makes grows with the weight of what it replaces, so the light rule reads
// every expert that carries more than this share of an average one's weight.
constexpr float kLightShare = 0.65f;

}  // namespace

int Substitution::choose(const Scores& scores, int experts, int top_k, uint8_t* at_hand, int32_t* ids) {
    const auto rank_of = [&](int32_t e) {
        return std::pair(std::isnan(scores.selection[e]) ? INFINITY : -scores.selection[e], e);
    };
    const int considered = std::min(experts, 2 * top_k);
    ranked_.resize(experts);
    std::iota(ranked_.begin(), ranked_.end(), 0);
    std::partial_sort(ranked_.begin(), ranked_.begin() + considered, ranked_.end(),
                      [&](int32_t a, int32_t b) { return rank_of(a) < rank_of(b); });
    const auto weight = [&](int32_t e) {
        return scores.logits ? std::exp(scores.probability[e] - scores.probability[ranked_[0]]) : scores.probability[e];
    };
    float average = 0;
    for (int rank = 0; rank < top_k; ++rank) average += weight(ranked_[rank]) / top_k;

    int replaced = 0;
    for (int rank = 0; rank < top_k; ++rank) {
        const int32_t wanted = ids[rank] = ranked_[rank];
        if (at_hand[wanted]) continue;
        int32_t* best = nullptr;
        for (int32_t* next = ranked_.data() + top_k; next != ranked_.data() + considered; ++next) {
            const bool usable = *next >= 0 && at_hand[*next] && scores.selection[*next] > -INFINITY;
            if (usable && (!best || weight(*next) > weight(*best))) best = next;
        }
        const bool replaceable = rule_ == SubstitutionRule::Next || weight(wanted) < kLightShare * average;
        if (replaceable && best && weight(*best) >= ratio_ * weight(wanted)) {
            ids[rank] = *best;
            *best = -1;
            ++replaced;
        } else {
            at_hand[wanted] = true;
        }
    }
    return replaced;
}

}  // namespace moe
