#include "engine/stream/stages.h"

namespace moe {
namespace {

constexpr int kMicroBatchesPerLayer = 4;  // each builds its graph again for every stage
constexpr int kFewestStages = 12;         // longer ones would save little, and evict more of the hot set
constexpr int kShareOfSlots = 3;          // two stages at a time leave the hottest experts where they are
constexpr int kPicksForAll = 16;          // with this many for each expert, nearly all are used

// Whether these layers' experts take at most that part of each bank that cannot hold all of its own.
bool fits(const Shape& shape, int first, int end, double divisor) {
    std::vector<int> experts(shape.capacity.size());
    for (int layer = first; layer < end; ++layer) {
        const int bank = shape.bank_of_layer[layer];
        experts[bank] += shape.experts;
        if (shape.capacity[bank] < shape.keys_in(bank) && experts[bank] * divisor > shape.capacity[bank]) return false;
    }
    return true;
}

}  // namespace

std::vector<Stage> plan_stages(const Shape& shape, const std::vector<Stop>& stops, int tokens, int micro_batches,
                               bool everywhere) {
    if (stops.empty()) return {};
    const int last = stops.back().layer,
              longest = std::min(micro_batches / kMicroBatchesPerLayer, last / kFewestStages + 1);
    std::vector<int> ends;
    for (const Stop& stop : stops) {
        if (stop.can_cut && (everywhere || stop.layer > stops[0].layer)) ends.push_back(stop.layer);
    }
    ends.push_back(last + 1);

    std::vector<Stage> stages;
    for (const int end : ends) {
        const int first = stages.empty() ? stops[0].layer : stages.back().first;
        if (!everywhere && !stages.empty() && end - first <= longest && fits(shape, first, end, kShareOfSlots)) {
            stages.back().end = end;
            continue;
        }
        stages.push_back({stages.empty() ? first : stages.back().end, end});
        if (!everywhere && !fits(shape, stages.back().first, end, 1)) return {};
    }
    // Upstream runs the last layer only for the tokens whose logits are wanted.
    const bool dense = int64_t(tokens) * shape.top_k >= int64_t(kPicksForAll) * shape.experts;
    for (size_t i = 0; i < stages.size(); ++i) {
        stages[i].ahead = stages[std::min(i + 1, stages.size() - 1)].end;
        stages[i].read_until = dense ? std::min(stages[i].ahead, last) : 0;
    }
    return stages;
}

Stage own_part(const Stage& stage, const std::vector<int>& all, const std::vector<int>& own) {
    const auto before = [&](size_t layer) {
        return int(layer < all.size() ? std::lower_bound(own.begin(), own.end(), all[layer]) - own.begin()
                                      : own.size());
    };
    return {before(stage.first), before(stage.end), 0, stage.read_until ? before(all.size() - 1) : 0};
}

Stage reach_ahead(const Shape& shape, Stage own) {
    own.ahead = std::min(shape.layers(), own.end + 1);
    while (own.ahead < shape.layers() && fits(shape, own.first, own.ahead + 1, kShareOfSlots / 2.0)) ++own.ahead;
    own.read_until = std::min(own.read_until, own.ahead);
    return own;
}

}  // namespace moe
