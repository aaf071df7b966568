#include "cache/directory.h"

#include <stdexcept>
#include <utility>

namespace moe {

Directory::Directory(const Shape& shape, std::unique_ptr<Policy> policy)
    : shape_(shape),
      policy_(std::move(policy)),
      slot_of_(shape.keys(), kNoSlot),
      pins_(shape.keys()),
      pinned_slots_(shape.capacity.size()),
      used_slots_(shape.capacity.size()),
      home_(shape.layers(), kNoSlot) {
    for (int bank = 0; bank < int(shape.capacity.size()); ++bank) {
        Slot next = slots();
        key_in_.resize(next + shape.capacity[bank], kNoKey);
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

void Directory::vacate(Key key) {
    const Slot slot = std::exchange(slot_of_[key], kNoSlot);
    key_in_[slot] = kNoKey;
    --used_slots_[shape_.bank_of(key)];
    if (home_of(shape_.layer_of(key)) == kNoSlot) free_[shape_.bank_of(key)].push_back(slot);
}

}  // namespace moe
