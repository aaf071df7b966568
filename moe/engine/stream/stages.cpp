#include "engine/stream/stages.h"

namespace moe {
namespace {

constexpr int kMicroBatchesPerLayer = 4;  // each moves what is live at every cut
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

// A bank that is too small can have them uploaded for each micro-batch, from a tier that holds the next ones too.
bool has_room_for(Shape shape, int first, int end) {
    for (int bank = 0; bank < int(shape.places.size()); ++bank) {
        const int places = shape.places[bank];
        shape.capacity[bank] = std::max(shape.capacity[bank], places < shape.keys_in(bank) ? places / 2 : places);
    }
    return fits(shape, first, end, 1);
}

Stages::Stages(Shape shape, const std::vector<Stop>& stops, int micro_batches, Cuts cuts)
    : shape_(std::move(shape)), cuts_(cuts), start_(stops.at(0).layer) {
    for (const Stop& stop : stops) {
        if (stop.can_cut && (cuts != Cuts::Blind || stop.layer > start_)) ends_.push_back(stop.layer);
    }
    ends_.push_back(stops.back().layer + 1);
    longest_ = std::min(micro_batches / kMicroBatchesPerLayer, stops.back().layer / kFewestStages + 1);
    for (size_t i = 0; i < ends_.size() && cuts != Cuts::Everywhere; ++i) {
        const int first = i ? ends_[i - 1] : start_;
        cramped_layers_ += has_room_for(shape_, first, ends_[i]) ? 0 : ends_[i] - first;
    }
    stage_ = {start_, cuts == Cuts::Blind ? end_of_stage_from(start_, true) : ends_[0]};
    stage_.ahead = end_of_stage_from(stage_.end, cuts == Cuts::Blind);
}

int Stages::end_of_stage_from(int first, bool may_be_long) const {
    auto end = std::upper_bound(ends_.begin(), ends_.end() - 1, first);
    const auto may_end_at = [&](int layer) {
        return layer - first <= longest_ && fits(shape_, first, layer, kShareOfSlots);
    };
    while (may_be_long && end + 1 != ends_.end() && may_end_at(end[1])) ++end;
    return *end;
}

int Stages::share_of(int tokens) const {
    // The first stage may have no layer, and counts as one all the same.
    const auto done = [&](int layer) {
        return int(int64_t(tokens) * (1 + layer - start_) / (1 + ends_.back() - start_));
    };
    return done(stage_.end) - (first_ ? 0 : done(stage_.first));
}

void Stages::read_whole() {
    stage_.ahead = end_of_stage_from(stage_.end, cuts_ != Cuts::Everywhere);
    // Upstream runs the last layer only for the tokens whose logits are wanted.
    stage_.read_until = std::min(stage_.ahead, ends_.back() - 1);
}

void Stages::advance() {
    first_ = false;
    stage_ = {stage_.end, stage_.ahead, end_of_stage_from(stage_.ahead, cuts_ == Cuts::Blind), stage_.read_until};
}

bool surely_dense(const Shape& shape, int tokens) {
    return int64_t(tokens) * shape.top_k >= int64_t(kPicksForAll) * shape.experts;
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
