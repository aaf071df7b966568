#include "engine/predict/sweep.h"

#include <numeric>

namespace moe {

// These reads use time in which the drive would idle, and those not started when the route is known are dropped.
void Sweep::after(const Visit& visit) {
    const Shape& shape = cache_.shape();
    const int picks = visit.tokens * visit.top_k, target = visit.layer + 1;
    for (const int32_t* id = visit.ids; id != visit.ids + picks; ++id) {
        if (*id >= 0) ++uses_[shape.key(visit.layer, *id)];
    }
    const bool dense = int(cache_.routed()) * 2 >= index_.layers[visit.layer].experts && picks >= 4 * index_.experts;
    // Upstream runs the last layer only for the tokens whose logits are wanted.
    if (!dense || target + 1 >= shape.layers()) return;

    cache_.survey(target, prospects_);
    wanted_.clear();
    for (int expert = 0; expert < index_.layers[target].experts; ++expert) {
        if (prospects_[expert].whereabouts != Cache::Whereabouts::Slot) wanted_.push_back(expert);
    }
    const uint32_t* uses = &uses_[shape.key(target, 0)];
    std::sort(wanted_.begin(), wanted_.end(),
              [&](int a, int b) { return std::pair(uses[b], a) < std::pair(uses[a], b); });
    // An upload cannot be called off, and a short prompt leaves many experts unused. It gets only the likeliest, about
    // as many as the bus moves while a layer computes.
    int uploads = picks >= 32 * index_.experts ? index_.experts : int(cache_.routed()) / 5;
    const auto one_too_many = [&](int e) {
        return prospects_[e].whereabouts == Cache::Whereabouts::Ram && --uploads < 0;
    };
    wanted_.erase(std::remove_if(wanted_.begin(), wanted_.end(), one_too_many), wanted_.end());
    const int window = shape.capacity[shape.bank_of_layer[target]] / (cache_.has_room_for_all(target) ? 1 : 4);
    wanted_.resize(std::min<size_t>(wanted_.size(), window));
    cache_.prefetch(target, wanted_, Cache::Reason::Sweep, {cache_.now(), 1});
}

void Sweep::read_whole(int first, int end) {
    for (int layer = first; layer < end; ++layer) {
        wanted_.resize(index_.layers[layer].experts);
        std::iota(wanted_.begin(), wanted_.end(), 0);
        cache_.prefetch(layer, wanted_, Cache::Reason::Sweep, {cache_.now(), 1 + layer - first});
    }
}

}  // namespace moe
