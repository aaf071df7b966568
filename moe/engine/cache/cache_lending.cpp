// Giving memory back to the machine, and taking it again.
#include "engine/cache/cache.h"

namespace moe {
namespace {

constexpr uint64_t kPatienceNs = 10 * kSecond;

struct Reopen {
    void operator()(bool* exclusive) const { *exclusive = false; }
};
using Shut = std::unique_ptr<bool, Reopen>;

}  // namespace

// A route then needs no more passes than it did before.
int Cache::lendable(int bank) {
    const Lock lock(mutex_);
    return std::max(0, directory_.capacity(bank) - shape_.experts - 2 * shape_.top_k);
}

int Cache::lent(int bank) {
    const Lock lock(mutex_);
    return directory_.lent(bank);
}

Shape Cache::live_shape() {
    const Lock lock(mutex_);
    Shape live = shape_;
    for (int bank = 0; bank < int(live.capacity.size()); ++bank) {
        live.capacity[bank] = directory_.capacity(bank);
        live.places.push_back(supply_.places(bank));
    }
    return live;
}

void Cache::vacate(int bank, int slots) {
    directory_.drop_homes(bank);
    const auto& banks = shape_.bank_of_layer;
    const Key like = shape_.key(int(std::find(banks.begin(), banks.end(), bank) - banks.begin()), 0);
    while (directory_.free_slots(bank) < slots) {
        const auto [slot, evicted] = directory_.evict(like);
        note_eviction(evicted);
        supply_.replace(slot, evicted, kNoKey, nullptr);
    }
    supply_.commit();
}

int Cache::lend_host_slots(int bank, int slots) {
    const Lock lock(mutex_);
    if (exclusive_) return 0;
    retire_loads();
    if (directory_.unpinned_slots(bank) < slots) drop_guesses(Which::All);
    slots = std::min(slots, directory_.unpinned_slots(bank));
    vacate(bank, slots);
    for (int i = 0; i < slots; ++i) supply_.release(directory_.lend(bank));
    return slots;
}

void Cache::take_back_host_slots(int bank, int slots) {
    const Lock lock(mutex_);
    for (int i = 0; i < slots; ++i) {
        if (!directory_.is_withdrawn(directory_.last_lent(bank))) supply_.restore(directory_.last_lent(bank));
        directory_.take_back(bank, 1);
    }
    if (directory_.lent(bank) == 0) supply_.stores()[bank].host->take_back_all();
}

void Cache::resize_device_bank(int bank, int slots) {
    Lock lock(mutex_);
    const Shut shut(&(exclusive_ = true));
    const int before = directory_.capacity(bank);
    make_room(bank, before, lock, [](uint64_t waited) { return waited > kSecond; });
    DeviceStore& store = *supply_.stores()[bank].device;
    const int kept = std::min(before, slots) / store.binding_slots() * store.binding_slots();
    empty_slots(bank, directory_.first_slot(bank) + kept, directory_.first_slot(bank) + before, nullptr);
    // By way of the whole bindings that stay, so that the old memory and the new are never taken together.
    const int between = std::max(1, kept);
    store.resize(between);
    directory_.keep_first(bank, between);
    store.resize(slots);
    directory_.take_back(bank, slots - between);
}

void Cache::empty_slots(int bank, Slot from, Slot until, const Worth* worth) {
    std::fill(is_whole_.begin(), is_whole_.end(), false);
    directory_.drop_homes(bank);
    for (Slot slot = from; slot < until; ++slot) {
        const Key key = directory_.key_in(slot);
        if (key == kNoKey) continue;
        supply_.replace(slot, key, kNoKey, worth);
        directory_.remove(key);
        note_eviction(key);
    }
    supply_.commit();
}

uint64_t Cache::lend_tier(uint64_t bytes) {
    const Lock lock(mutex_);
    return supply_.lend_tier(bytes, directory_.policy());
}

uint64_t Cache::take_back_tier(uint64_t bytes) {
    Lock lock(mutex_);
    return supply_.take_back_tier(bytes, lock);
}

uint64_t Cache::lent_of_tier() {
    const Lock lock(mutex_);
    return supply_.lent_of_tier();
}

void Cache::withdraw(int bank, int first, int end) {
    Lock lock(mutex_);
    const Shut shut(&(exclusive_ = true));
    const Slot from = directory_.first_slot(bank) + first, until = from + end - first;
    const auto is_inside = [&](Key key) { return directory_.slot_of(key) >= from && directory_.slot_of(key) < until; };
    drop_guesses_if([&](const Held& held) { return !held.place && is_inside(held.key); });
    for (const Key key : loading_) {
        if (is_inside(key)) supply_.cancel(directory_.slot_of(key));
    }
    for (const Key key : loading_) {  // which nobody changes meanwhile
        for (int part = 0; part < parts_of(key) && is_inside(key); ++part)
            supply_.await(directory_.slot_of(key), part, lock, [](uint64_t waited) { return waited > kPatienceNs; });
    }
    retire_loads();
    empty_slots(bank, from, until, &worth_);
    if (DeviceStore* store = supply_.stores()[bank].device.get()) store->settle();
    directory_.withdraw(bank, from, until);
}

void Cache::put_back(int bank, int first, int end) {
    const Lock lock(mutex_);
    directory_.put_back(bank, directory_.first_slot(bank) + first, directory_.first_slot(bank) + end);
}

}  // namespace moe
