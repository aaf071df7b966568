#include "core/directory.h"

#include <stdexcept>

namespace moe {

Directory::Directory(const Shape& shape, std::unique_ptr<Policy> policy)
    : shape_(shape),
      policy_(std::move(policy)),
      slot_of_(shape.keys(), kNoSlot),
      pins_(shape.keys()),
      pinned_slots_(shape.capacity.size()) {
    for (int capacity : shape.capacity) {
        key_in_.resize(key_in_.size() + capacity, kNoKey);
        auto& slots = free_.emplace_back();
        for (int i = 1; i <= capacity; ++i) slots.push_back(Slot(key_in_.size()) - i);
    }
}

void Directory::pin(Key key) {
    if (pins_[key]++ == 0) ++pinned_slots_[shape_.bank_of(key)];
}

void Directory::unpin(Key key) {
    if (--pins_[key] == 0) --pinned_slots_[shape_.bank_of(key)];
}

Directory::Admission Directory::admit(Key key) {
    std::vector<Slot>& free = free_[shape_.bank_of(key)];
    Admission admission{kNoSlot, kNoKey};
    if (free.empty()) {
        admission.evicted = policy_->evict(key, pins_);
        if (admission.evicted == kNoKey || pins_[admission.evicted]) throw std::logic_error("no expert can be evicted");
        admission.slot = slot_of_[admission.evicted];
        slot_of_[admission.evicted] = kNoSlot;
    } else {
        admission.slot = free.back();
        free.pop_back();
    }
    slot_of_[key] = admission.slot;
    key_in_[admission.slot] = key;
    policy_->admit(key);
    pin(key);
    return admission;
}

void Directory::remove(Key key) {
    policy_->remove(key);
    free_[shape_.bank_of(key)].push_back(slot_of_[key]);
    key_in_[slot_of_[key]] = kNoKey;
    slot_of_[key] = kNoSlot;
}

}  // namespace moe
