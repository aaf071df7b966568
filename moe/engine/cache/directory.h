// Which expert is in which slot, and which slots are pinned.
#pragma once

#include <atomic>
#include <deque>
#include <functional>

#include "engine/cache/policy/policy.h"

namespace moe {

using Slot = int32_t;
constexpr Slot kNoSlot = -1;

class Directory {
public:
    Directory(const Shape& shape, std::unique_ptr<Policy> policy);

    const Shape& shape() const { return shape_; }
    Policy& policy() const { return *policy_; }
    Slot slot_of(Key key) const { return slot_of_[key]; }
    Key key_in(Slot slot) const { return key_in_[slot]; }
    int slots() const { return int(key_in_.size()); }
    int capacity(int bank) const { return shape_.capacity[bank] - away_slots_[bank]; }
    int free_slots(int bank) const { return capacity(bank) - used_slots_[bank]; }
    int unpinned_slots(int bank) const { return capacity(bank) - pinned_slots_[bank]; }

    // In a bank with room for all its experts each has a slot of its own, and a layer's lie in order from this one.
    Slot home_of(int layer) const { return home_[layer]; }

    bool pinned(Key key) const { return pins_[key] > 0; }

    // For a resident expert. Pins add up.
    void pin(Key key);
    void unpin(Key key);

    struct Admission {
        Slot slot;
        Key evicted;
    };
    // Gives an absent expert a pinned slot. Its bank must have an unpinned one.
    Admission admit(Key key);
    // Has the policy free a slot in this expert's bank, which must have an unpinned expert.
    Admission evict(Key like);
    bool would_outlive(Key key, float times) const { return policy_->would_outlive(key, times, pins_); }
    // Frees the slot of an unpinned expert.
    void remove(Key key);

    // A bank that lends has to share its slots first.
    void drop_homes(int bank);
    // Takes a free slot out of use.
    Slot lend(int bank);
    // Lends all but so many of a bank's first slots. The others must be empty.
    void keep_first(int bank, int slots);
    Slot last_lent(int bank) const { return lent_[bank].back(); }
    // The last lent first.
    void take_back(int bank, int slots);
    int lent(int bank) const { return int(lent_[bank].size()); }

    // Takes the slots [first, end) out of use, or puts them back. They must be empty, and may be lent too.
    void withdraw(int bank, Slot first, Slot end);
    void put_back(int bank, Slot first, Slot end);
    bool is_withdrawn(Slot slot) const { return away_[slot] & kWithdrawn; }
    Slot first_slot(int bank) const;

private:
    enum Away : uint8_t { kLent = 1, kWithdrawn = 2 };

    void vacate(Key key);
    void forget_away(int bank);
    void send_away(int bank, Slot slot, Away why);
    void bring_back(int bank, Slot slot, Away why);

    const Shape shape_;
    const std::unique_ptr<Policy> policy_;
    std::vector<Slot> slot_of_;
    std::vector<Key> key_in_;
    Pins pins_;
    std::vector<std::deque<Slot>> free_;  // used from the back. One that was just evicted may still be written back
    std::vector<std::vector<Slot>> lent_;
    std::vector<uint8_t> away_;  // by slot
    std::vector<int> pinned_slots_, used_slots_, away_slots_;
    std::vector<std::atomic<Slot>> home_;
};

}  // namespace moe
