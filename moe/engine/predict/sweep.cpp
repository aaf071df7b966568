#include "engine/predict/sweep.h"

#include <numeric>

namespace moe {
namespace {

constexpr double kWaste = 0.1;  // of the bytes that a layer needs
constexpr double kLeastChance = 0.25;
constexpr int kRecentLayers = 3;
constexpr double kPriorWeight = 4;  // with few missing, all the experts' share says more

}  // namespace

Sweep::Sweep(const Index& index, Cache& cache)
    : index_(index),
      cache_(cache),
      uses_(cache.shape().keys()),
      tallies_(index.layers.size()),
      used_(uses_.size()),
      missing_(uses_.size()) {}

void Sweep::begin_prompt() {
    std::fill(tallies_.begin(), tallies_.end(), Tally());
}

void Sweep::watch(int layer) {
    if (std::exchange(tallies_[layer].watched, true)) return;
    cache_.survey(layer, prospects_);
    for (int expert = 0; expert < index_.layers[layer].experts; ++expert) {
        const Key key = cache_.shape().key(layer, expert);
        used_[key] = false;
        tallies_[layer].missing += missing_[key] = prospects_[expert].whereabouts == Cache::Whereabouts::Drive;
    }
}

void Sweep::note(const Visit& visit, bool whole) {
    watch(visit.layer);
    Tally& tally = tallies_[named_layer_ = visit.layer];
    named_.clear();
    for (const int32_t* id = visit.ids; id != visit.ids + visit.tokens * visit.top_k && !tally.whole; ++id) {
        if (*id < 0) continue;
        const Key key = cache_.shape().key(visit.layer, *id);
        ++uses_[key];
        if (std::exchange(used_[key], true)) continue;
        named_.push_back(*id);
        ++tally.used;
        tally.missing_used += missing_[key];
    }
    tally.whole |= whole;
}

// That a missing expert is needed.
double Sweep::chance(int first, int end) const {
    double experts = 0, used = 0, missing = 0, missing_used = 0;
    for (int layer = std::max(0, first); layer < std::min(end, int(tallies_.size())); ++layer) {
        const Tally& tally = tallies_[layer];
        if (tally.used == 0) continue;
        experts += index_.layers[layer].experts;
        used += tally.used;
        missing += tally.missing;
        missing_used += tally.missing_used;
    }
    return used > 0 ? (missing_used + kPriorWeight * used / experts) / (missing + kPriorWeight) : 0;
}

double Sweep::recent_chance(int layer) const {
    return chance(layer + 1 - kRecentLayers, layer + 1);
}

bool Sweep::is_dense(int layer, int next) const {
    return std::max(recent_chance(layer), chance(next, next + 1)) * (1 + kWaste) >= 1;
}

// Those that earlier prompts used most come first.
void Sweep::want_likely(int layer, double chance, int uploads) {
    watch(layer);
    cache_.survey(layer, prospects_);
    const uint32_t* uses = &uses_[cache_.shape().key(layer, 0)];
    wanted_.resize(index_.layers[layer].experts);
    std::iota(wanted_.begin(), wanted_.end(), 0);
    std::sort(wanted_.begin(), wanted_.end(),
              [&](int a, int b) { return std::pair(uses[b], a) < std::pair(uses[a], b); });
    // Tiny experts waste as much already, on the rest of their blocks.
    const Layer& shape = index_.layers[layer];
    const double waste =
        std::max(kWaste / 4, kWaste - double(shape.parts.size()) * index_.alignment() / shape.expert_bytes());
    double reads = chance < kLeastChance ? 0 : waste * chance * tallies_[layer].missing / (1 - chance + 1e-9);
    const auto unwanted = [&](int expert) {
        const Cache::Whereabouts where = prospects_[expert].whereabouts;
        return where == Cache::Whereabouts::Slot || (where == Cache::Whereabouts::Ram ? --uploads < 0 : --reads < 0);
    };
    wanted_.erase(std::remove_if(wanted_.begin(), wanted_.end(), unwanted), wanted_.end());
}

void Sweep::want_used(int layer) {
    wanted_.clear();
    for (int expert = 0; expert < index_.layers[layer].experts; ++expert) {
        if (!tallies_[layer].whole || used_[cache_.shape().key(layer, expert)]) wanted_.push_back(expert);
    }
}

void Sweep::read(int layer, int ahead, bool long_shot) {
    if (!wanted_.empty()) cache_.prefetch(layer, wanted_, Cache::Reason::Sweep, {cache_.now(), ahead, long_shot});
}

// These reads use time in which the drive would idle, and those not started when the route is known are dropped.
void Sweep::after(const Visit& visit) {
    const Shape& shape = cache_.shape();
    const int picks = visit.tokens * visit.top_k, target = visit.layer + 1, routed = int(cache_.routed());
    // Upstream runs the last layer only for the tokens whose logits are wanted.
    if (routed * 2 < index_.layers[visit.layer].experts || picks < 4 * index_.experts || target + 1 >= shape.layers())
        return;
    // An upload cannot be called off, and a short prompt leaves many experts unused. It gets only the likeliest, about
    // as many as the bus moves while a layer computes.
    want_likely(target, recent_chance(visit.layer),
                routed * (1 + kWaste / 2) >= index_.layers[visit.layer].experts ? index_.experts : routed / 5);
    const int window = shape.capacity[shape.bank_of_layer[target]] / (cache_.has_room_for_all(target) ? 1 : 4);
    wanted_.resize(std::min<size_t>(wanted_.size(), window));
    read(target, 1);
}

void Sweep::enter(int first, int end, int read_until) {
    const bool is_known = first < end && tallies_[first].whole;
    if (is_known) cache_.narrow(first, &used_[cache_.shape().key(first, 0)]);
    for (int layer = first; layer < std::max(read_until, first + is_known); ++layer) {
        watch(layer);
        want_used(layer);
        read(layer, 1 + layer - first);
    }
    // The next layer's first routes come only when a micro-batch is through this one, and the drive may be done before.
    if (end < read_until || end + 1 >= int(tallies_.size()) || !is_known) return;
    want_likely(end, recent_chance(first), 0);
    read(end, 1 + end - first, true);
}

void Sweep::read_named() {
    std::swap(wanted_, named_);
    named_.clear();
    read(named_layer_, 2);
}

}  // namespace moe
