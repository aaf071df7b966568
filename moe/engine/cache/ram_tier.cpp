#include "engine/cache/ram_tier.h"

#include <cstring>

namespace moe {
namespace {

constexpr int kFewestPieces = 4;
constexpr int kCandidates = 64;     // the coldest of these is nearly as cold as the coldest of all
constexpr int kStride = 1'000'003;  // a prime, so the hand reaches every place. Neighbours are often of one layer
// A read into a place waits until it is vacated, and so do the reads behind it. What was just written back is often
// cold.
constexpr float kWorthOfAMove = kAboveAnyHeat / 4;

// The driver's pinned memory may refuse a direct read, and must not be a late one's target.
void land(const Read& read, uint64_t at, const uint8_t* data, size_t size) {
    const auto& part = static_cast<const RamTier::PartRead&>(read);
    part.place->bus->wait_for_own(part.place->vacated_by);
    memcpy(part.memory + at, data, size);
}

// What the slots cannot hold comes first, and duplicates share the rest. Banks that are `served` get none.
std::vector<int> share_places(const Layout& layout, uint64_t bytes, const std::vector<int>& served) {
    const auto outside = [&](const Bank& bank) {
        return bank.placement.host || served[&bank - layout.banks.data()] ? 0 : bank.experts - bank.sure_slots();
    };
    double all_outside = 0, all_inside = 0;
    for (const Bank& bank : layout.banks) {
        all_outside += double(outside(bank)) * bank.slot_bytes;
        all_inside += outside(bank) ? double(bank.sure_slots()) * bank.slot_bytes : 0;
    }
    std::vector<int> places;
    for (const Bank& bank : layout.banks) {
        places.push_back(!outside(bank)
                             ? 0
                             : int(outside(bank) * std::min(1.0, bytes / all_outside) +
                                   bank.sure_slots() * std::clamp((bytes - all_outside) / all_inside, 0.0, 1.0)));
    }
    return places;
}

}  // namespace

// A bank without room for a layer first gets the places in which a long prompt's stages can wait, within half the tier.
std::vector<int> count_places(const Layout& layout, uint64_t bytes) {
    std::vector<int> served(layout.banks.size());
    for (uint64_t left = bytes;;) {
        std::vector<int> places = share_places(layout, left, served);
        const uint64_t before = left;
        for (size_t i = 0; i < places.size(); ++i) {
            const Bank& bank = layout.banks[i];
            const int needed = std::min(bank.experts, 2 * bank.layer_experts);
            const bool lacks = !bank.placement.host && bank.sure_slots() < bank.layer_experts && places[i] < needed;
            if (lacks && !served[i] && needed * bank.slot_bytes + bytes / 2 <= left)
                left -= (served[i] = needed) * bank.slot_bytes;
            places[i] += served[i];
        }
        if (left == before) return places;
    }
}

RamTier::RamTier(const Index& index, const Layout& layout, const Stores& stores, uint64_t bytes)
    : index_(index),
      shape_(layout.shape(index)),
      land_{land, {}},
      place_of_(shape_.keys()),
      in_slot_(shape_.keys()),
      links_(shape_.keys()) {
    for (const int count : count_places(layout, bytes)) {
        const size_t bank = pools_.size();
        Pool& pool = pools_.emplace_back(links_);
        pool.bus = stores[bank].bus.get();
        pool.duplex = stores[bank].duplex;
        pool.like = &index.layers[layout.banks[bank].layers[0]];
        pool.first = places();
        pool.slots = layout.banks[bank].sure_slots();
        pool.outside = shape_.keys_in(int(bank)) - pool.slots;
        const uint64_t each = pool.like->expert_bytes();
        const int per_piece = int(std::clamp<uint64_t>(kPieceBytes / each, 1, count / kFewestPieces + 1));
        for (int left = count; left > 0; left -= per_piece)
            pool.pieces.push_back({std::min(left, per_piece), std::min(left, per_piece) * each});
        for (int i = 0; i < count; ++i) {
            Place& place = places_.emplace_back();
            place.bus = pool.bus;
            for (PartRead& part : place.parts) {
                part.place = &place;
                part.handler = &land_;
            }
        }
    }
}

int RamTier::count(const Place& place, Read::State state) const {
    return int(
        std::count_if(place.parts, place.parts + parts_of(place), [&](const Read& r) { return r.state == state; }));
}

void RamTier::set_in_slot(Key key, bool in_slot) {
    in_slot_[key] = in_slot;
    pool_of(key).duplicates.remove(key);
    if (in_slot && find(key) && find(key)->pins == 0) pool_of(key).duplicates.push(key);
}

RamTier::Place* RamTier::take_spare(Key key) {
    Pool& pool = pool_of(key);
    if (pool.free.empty()) return pool.duplicates.size() ? give(*find(pool.duplicates.oldest()), key) : nullptr;
    Place& place = *pool.free.back();
    pool.free.pop_back();
    return give(place, key);
}

// On a duplex bus write-backs are free, so only those stay whose uploads may still be under way: a read into such a
// place would stall the drive.
int RamTier::duplicates_to_keep(int bank) const {
    const Pool& pool = pools_[bank];
    const int usual = can_hold_the_rest(bank) ? 0 : std::min(pool.slots, pool.count / kPlacesForADuplicate);
    return pool.duplex ? std::min(usual, 2 * shape_.top_k) : usual;
}

RamTier::Place* RamTier::take(Key key, const Worth* worth, bool in_use) {
    const Pool& pool = pool_of(key);
    const int kept = duplicates_to_keep(shape_.bank_of(key));
    if (!worth || !pool.free.empty() || pool.duplicates.size() > kept) return take_spare(key);
    const float own = (*worth)(key);
    Place* const place = take_from_lesser(key, in_use ? std::max(own, kAboveAnyHeat - 1) : own, *worth);
    return place ? place : take_spare(key);
}

RamTier::Place* RamTier::take_from_lesser(Key key, float own, const Worth& worth) {
    Pool& pool = pool_of(key);
    Place* least = nullptr;
    for (int left = std::min(kCandidates, pool.count); left > 0; --left) {
        Place& place = places_[pool.first + std::exchange(pool.hand, (pool.hand + kStride) % pool.count)];
        if (place.pins > 0 || place.key == kNoKey || in_slot(place.key)) continue;
        float value = worth(place.key);
        if (value <= own && !pool.bus->has_landed(place.last_move)) value += kWorthOfAMove;
        if (value > own) continue;
        least = &place;
        if ((own = value) == 0) break;  // a policy without a forecast takes the places in turn
    }
    return least ? give(*least, key) : nullptr;
}

RamTier::Place* RamTier::give(Place& place, Key key) {
    if (place.key != kNoKey) clear(place);
    ++occupied_;
    place.key = key;
    place.pins = 1;
    place.vacated_by = place.last_move;
    for (int i = 0; i < parts_of(place); ++i)
        place.parts[i].aim(index_, shape_.layer_of(key), shape_.expert_of(key), i);
    return place_of_[key] = &place;
}

void RamTier::clear(Place& place) {
    --occupied_;
    pool_of(place.key).duplicates.remove(place.key);
    place_of_[std::exchange(place.key, kNoKey)] = nullptr;
}

void RamTier::pin(Place& place) {
    ++place.pins;
    pool_of(place.key).duplicates.remove(place.key);
}

void RamTier::unpin(Place& place) {
    if (--place.pins > 0) return;
    if (place.lent) return clear(place);
    if (whole(place)) return set_in_slot(place.key, in_slot(place.key));
    pool_of(place.key).free.push_back(&place);
    clear(place);
}

}  // namespace moe
