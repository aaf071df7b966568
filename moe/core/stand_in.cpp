#include "core/stand_in.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moe {

int StandIns::choose(const Scores& scores, int experts, int top_k, uint8_t* at_hand, uint8_t* skipped, int32_t* ids) {
    const auto rank_of = [&](int32_t e) { return std::pair(std::isnan(scores.selection[e]) ? INFINITY : -scores.selection[e], e); };
    const int considered = std::min(experts, 2 * top_k);
    ranked_.resize(experts);
    std::iota(ranked_.begin(), ranked_.end(), 0);
    std::partial_sort(ranked_.begin(), ranked_.begin() + considered, ranked_.end(), [&](int32_t a, int32_t b) { return rank_of(a) < rank_of(b); });
    const auto weight = [&](int32_t e) {
        return scores.logits ? std::exp(scores.probability[e] - scores.probability[ranked_[0]]) : scores.probability[e];
    };
    float total = 0;
    for (int rank = 0; rank < top_k; ++rank) total += weight(ranked_[rank]);

    static const int variant = getenv("XV") ? atoi(getenv("XV")) : 0;
    static const float xp = getenv("XP") ? atof(getenv("XP")) : 0;
    int avoided = 0;
    for (int rank = 0; rank < top_k; ++rank) {
        const int32_t wanted = ids[rank] = ranked_[rank];
        if (at_hand[wanted]) continue;
        int32_t* best = nullptr;
        for (int32_t* next = ranked_.data() + top_k; next != ranked_.data() + considered; ++next) {
            const bool usable = *next >= 0 && at_hand[*next] && scores.selection[*next] > -INFINITY;
            if (usable && (!best || weight(*next) > weight(*best))) best = next;
        }
        const float share = weight(wanted) / total * top_k;
        bool swap = best && weight(*best) >= ratio_ * weight(wanted), skip = false;
        if (variant == 1) swap = false, skip = share < ratio_;
        if (variant == 2) swap = best && share < ratio_;
        if (variant == 3) swap = best && share < ratio_ && weight(*best) >= xp * weight(wanted), skip = !swap && share < ratio_;
        if (variant == 4) swap = best && share < ratio_ && weight(*best) >= xp * weight(wanted);
        if (swap) {
            ids[rank] = *best;
            *best = -1;
            ++avoided;
        } else if (skip) {
            skipped[wanted] = true;
            ++avoided;
        } else {
            at_hand[wanted] = true;
            skipped[wanted] = false;
        }
    }
    (void)rule_;
    return avoided;
}

}  // namespace moe
