#include "engine/cache/directory.h"

#include <numeric>
#include <stdexcept>
#include <utility>

namespace moe {

Directory::Directory(const Shape& shape, std::unique_ptr<Policy> policy)
    : shape_(shape),
      policy_(std::move(policy)),
      slot_of_(shape.keys(), kNoSlot),
      pins_(shape.keys()),
      lent_(shape.capacity.size()),
      pinned_slots_(shape.capacity.size()),
      used_slots_(shape.capacity.size()),
      away_slots_(shape.capacity.size()),
      home_(shape.layers()) {
    std::fill(home_.begin(), home_.end(), kNoSlot);
    for (int bank = 0; bank < int(shape.capacity.size()); ++bank) {
        Slot next = slots();
        key_in_.resize(next + shape.capacity[bank], kNoKey);
        away_.resize(slots());
        auto& free = free_.emplace_back();
        if (shape.capacity[bank] < shape.keys_in(bank)) {
            for (Slot slot = slots(); slot-- > next;) free.push_back(slot);
            continue;
        }
        for (int layer = 0; layer < shape.layers(); ++layer) {
            if (shape.bank_of_layer[layer] == bank) home_[layer] = std::exchange(next, next + shape.experts);
        }
    }
}

void Directory::pin(Key key) {
    if (pins_[key]++ == 0) ++pinned_slots_[shape_.bank_of(key)];
}

void Directory::unpin(Key key) {
    if (--pins_[key] == 0) --pinned_slots_[shape_.bank_of(key)];
}

Directory::Admission Directory::admit(Key key) {
    const int bank = shape_.bank_of(key);
    const Slot home = home_of(shape_.layer_of(key));
    Admission admission{home + shape_.expert_of(key), kNoKey};
    if (home == kNoSlot) {
        if (free_[bank].empty()) admission = evict(key);
        admission.slot = free_[bank].back();
        free_[bank].pop_back();
    }
    ++used_slots_[bank];
    slot_of_[key] = admission.slot;
    key_in_[admission.slot] = key;
    policy_->admit(key);
    pin(key);
    return admission;
}

Directory::Admission Directory::evict(Key like) {
    const Key victim = policy_->evict(like, pins_);
    if (victim == kNoKey || pins_[victim]) throw std::logic_error("no expert can be evicted");
    const Admission freed{slot_of_[victim], victim};
    vacate(victim);
    return freed;
}

void Directory::remove(Key key) {
    policy_->remove(key);
    vacate(key);
}

Slot Directory::first_slot(int bank) const {
    return std::accumulate(shape_.capacity.begin(), shape_.capacity.begin() + bank, 0);
}

void Directory::drop_homes(int bank) {
    bool had_homes = false;
    for (int layer = 0; layer < shape_.layers(); ++layer)
        had_homes |= shape_.bank_of_layer[layer] == bank && home_[layer].exchange(kNoSlot) != kNoSlot;
    for (Slot slot = first_slot(bank), end = first_slot(bank + 1); had_homes && slot < end; ++slot) {
        if (key_in_[slot] == kNoKey) free_[bank].push_back(slot);
    }
}

Slot Directory::lend(int bank) {
    send_away(bank, lent_[bank].emplace_back(free_[bank].back()), kLent);
    free_[bank].pop_back();
    return lent_[bank].back();
}

void Directory::keep_first(int bank, int slots) {
    for (Slot slot = first_slot(bank) + capacity(bank); slot-- > first_slot(bank) + slots;)
        send_away(bank, lent_[bank].emplace_back(slot), kLent);
    forget_away(bank);
}

void Directory::forget_away(int bank) {
    std::deque<Slot>& free = free_[bank];
    free.erase(std::remove_if(free.begin(), free.end(), [&](Slot slot) { return away_[slot]; }), free.end());
}

void Directory::take_back(int bank, int slots) {
    for (; slots > 0; --slots, lent_[bank].pop_back()) bring_back(bank, lent_[bank].back(), kLent);
}

void Directory::withdraw(int bank, Slot first, Slot end) {
    drop_homes(bank);
    for (Slot slot = first; slot < end; ++slot) send_away(bank, slot, kWithdrawn);
    forget_away(bank);
}

// The lowest are used first, since the highest are the first to go again.
void Directory::put_back(int bank, Slot first, Slot end) {
    for (Slot slot = end; slot-- > first;) bring_back(bank, slot, kWithdrawn);
}

void Directory::send_away(int bank, Slot slot, Away why) {
    away_slots_[bank] += !away_[slot];
    away_[slot] |= why;
}

void Directory::bring_back(int bank, Slot slot, Away why) {
    if (away_[slot] &= ~why) return;
    --away_slots_[bank];
    free_[bank].push_back(slot);
}

void Directory::vacate(Key key) {
    const Slot slot = std::exchange(slot_of_[key], kNoSlot);
    key_in_[slot] = kNoKey;
    --used_slots_[shape_.bank_of(key)];
    if (home_of(shape_.layer_of(key)) == kNoSlot) free_[shape_.bank_of(key)].push_front(slot);
}

}  // namespace moe
