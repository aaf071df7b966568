// Routes and leases. cache_ahead.cpp has what is fetched before it is asked for, and cache_sharing.cpp the CPU's share.
#include "engine/cache/cache.h"

namespace moe {
namespace {

// std::stable_partition allocates.
template <class Predicate>
void move_to_front(std::vector<int32_t>& items, std::vector<int32_t>& scratch, Predicate first) {
    scratch.clear();
    size_t kept = 0;
    for (const int32_t item : items) (first(item) ? items[kept++] : scratch.emplace_back()) = item;
    std::copy(scratch.begin(), scratch.end(), items.begin() + kept);
}

}  // namespace

Cache::Cache(const Shape& shape, std::unique_ptr<Policy> policy, Supply& supply, Stats& stats,
             std::optional<double> cpu_share)
    : shape_(shape),
      supply_(supply),
      stats_(stats),
      directory_(shape_, std::move(policy)),
      keys_(shape_.keys()),
      routed_at_(shape_.layers()),
      is_whole_(shape_.layers()),
      cpu_helps_(shape_.layers()),
      is_routed_(shape_.experts),
      split_(cpu_share),
      spent_(shape_.capacity.size()) {
    for (auto* list : {&routed_, &scratch_, &admitted_, &lease_.experts, &lease_.slots}) list->reserve(shape_.experts);
    guesses_.reserve(directory_.slots());
    loading_.reserve(directory_.slots());
}

int Cache::route(const Visit& visit, const Impatience& impatient) {
    Lock lock(mutex_);
    end_lease();
    for (int32_t expert : routed_) is_routed_[expert] = kNot;
    routed_.clear();
    layer_ = visit.layer;
    prompt_ = visit.prompt;
    routed_at_[layer_] = ++now_;
    directory_.policy().visit(visit);
    // Walked backwards and then reversed, which orders a prompt's experts by their last use.
    for (int i = visit.tokens * visit.top_k; i-- > 0;) {
        const int32_t expert = visit.ids[i];
        if (expert >= 0 && !std::exchange(is_routed_[expert], kRouted)) routed_.push_back(expert);
    }
    std::reverse(routed_.begin(), routed_.end());
    for (int32_t expert : routed_) count(shape_.key(layer_, expert));
    drop_guesses(Which::Judged);
    retire_loads();
    judge_passed(prompt_ ? layer_ : -1);

    const int capacity = pass_slots_ = directory_.capacity(shape_.bank_of_layer[layer_]);
    if (capacity == 0) return passes_ = 0;  // a simulated budget that is split too finely
    passes_ = std::max(1, (int(routed_.size()) + capacity - 1) / capacity);
    exclusive_ = true;
    cpu_helps_[layer_] = visit.cpu_helps && passes_ == 1;
    if (prompt_) candidates_.clear();
    if (passes_ == 1) lease(0, {0, kMaxParts}, lock, impatient);
    exclusive_ = passes_ > 1;
    return passes_;
}

void Cache::count(Key key) {
    const Reason reason = std::exchange(keys_[key].reason, Reason::None);
    const bool guessed_into_ram = std::exchange(keys_[key].guessed_into_ram, false);
    const bool fetched = reason == Reason::Guess || reason == Reason::Sweep || guessed_into_ram;
    keys_[key].swept_into_ram = false;
    if (directory_.slot_of(key) != kNoSlot) directory_.policy().use(key);
    if (keys_[key].stay != Stay::Settled) prompt_ ? pass_through(key) : settle(key);
    if (whole(key) && !fetched) {
        ++stats_.hits;
        return;
    }
    const bool from_ram =
        !std::exchange(keys_[key].owed, false) && (fetched ? keys_[key].from_ram : supply_.in_ram(key));
    const uint64_t early = guessed_into_ram                        ? supply_.progress_in_ram(key)
                           : reason == Reason::Guess && whole(key) ? progress(key)
                                                                   : 0;
    if (!keys_[key].long_shot) earnings_.useful += early;
    ++(early ? stats_.prefetch_hits : stats_.misses);
    if (!early && from_ram) ++stats_.ram_hits;
    if (!from_ram) stats_.needed_bytes += supply_.bytes(layer_);
}

const Lease& Cache::acquire(int pass, Parts parts, const Impatience& impatient) {
    if (passes_ == 1) return lease_;
    Lock lock(mutex_);
    end_lease();
    lease(pass, parts, lock, impatient);
    return lease_;
}

void Cache::lease(int pass, Parts wanted, Lock& lock, const Impatience& impatient) {
    const auto slot_of = [&](int32_t expert) { return directory_.slot_of(shape_.key(layer_, expert)); };
    const int bank = shape_.bank_of_layer[layer_], parts = supply_.parts(layer_);
    if (pass == 0) move_to_front(routed_, scratch_, [&](int32_t expert) { return slot_of(expert) != kNoSlot; });
    if (passes_ == 1 && parts > 0)
        move_to_front(routed_, scratch_, [&](int32_t e) { return slot_of(e) != kNoSlot && arrived(slot_of(e), 0); });
    lease_.layer = layer_;
    if (cpu_helps_[layer_]) lease_in_ram();
    const size_t capacity = pass_slots_, first = pass * capacity;
    const size_t last = std::min(routed_.size() - lease_.in_ram.size(), first + capacity);

    // Residents are pinned before anything is evicted.
    for (const bool resident : {true, false}) {
        if (!resident) make_room(bank, int(last - first - lease_.experts.size()), lock, impatient);
        for (size_t i = first; i < last; ++i) {
            if ((slot_of(routed_[i]) != kNoSlot) != resident) continue;
            const Key key = shape_.key(layer_, routed_[i]);
            if (resident) directory_.pin(key);
            lease_.slots.push_back(resident ? directory_.slot_of(key) : admit(key, true));
            lease_.experts.push_back(routed_[i]);
            if (!resident && prompt_) pass_through(key);
            if (passes_ == 1 && is_staged(key)) keep(key);
        }
    }
    if (cpu_helps_[layer_]) split_lease();
    supply_.commit();
    bool reads = false;
    for (int each = wanted.first; each < std::min(parts, wanted.end); ++each) {
        for (int32_t expert : lease_.experts) fetch(shape_.key(layer_, expert), each, {});
        for (const Lease::InRam& expert : lease_.in_ram) reads |= supply_.fetch(*expert.place, each, {});
    }
    if (reads || !loading_.empty()) supply_.kick();
}

// Where the CPU helps, this thread has the time, and another would hold the lock when the next route comes.
bool Cache::catch_up() {
    const Lock lock(mutex_);
    directory_.policy().catch_up();
    if (!cpu_helps_[layer_] || exclusive_) return missing_headroom() > 0;
    promote();
    make_headroom();
    return false;
}

// With a few slots written back beforehand, a miss waits for its own upload alone. Where the CPU helps, they are lent
// to the parts that only pass through.
int Cache::headroom(int bank) const {
    const int wanted = cpu_helps_[layer_] ? shape_.top_k : supply_.writes_back(bank) ? 2 * shape_.top_k : 0;
    return std::min(wanted, directory_.capacity(bank) / 32);
}

int Cache::missing_headroom() const {
    const int bank = shape_.bank_of_layer[layer_];
    if (prompt_ || exclusive_ || routed_.empty() || directory_.home_of(layer_) != kNoSlot) return 0;
    return std::min(headroom(bank) - slots_on_loan(), directory_.unpinned_slots(bank)) - directory_.free_slots(bank);
}

void Cache::write_back() {
    const Lock lock(mutex_);
    make_headroom();
}

void Cache::make_headroom() {
    while (missing_headroom() > 0) {
        if (free_a_spent_slot(shape_.bank_of_layer[layer_])) continue;
        const auto [slot, evicted] = directory_.evict(shape_.key(layer_, routed_[0]));
        note_eviction(evicted);
        supply_.replace(slot, evicted, kNoKey, &worth_);
    }
    supply_.commit();
}

void Cache::release(bool guesses) {
    const Lock lock(mutex_);
    end_lease();
    exclusive_ = false;
    if (guesses) drop_guesses(Which::Unstaged);
}

void Cache::end_lease() {
    for (int32_t expert : lease_.experts) {
        const Key key = shape_.key(lease_.layer, expert);
        if (count_parts(key, Read::State::Busy) > 0) {  // only a failed batch leaves reads behind
            note_loading(key);
            supply_.cancel(directory_.slot_of(key));
        }
        directory_.unpin(key);
    }
    lease_.experts.clear();
    lease_.slots.clear();
    end_lease_in_ram();
}

void Cache::retire_loads() {
    supply_.commit();
    const auto finished = [&](Key key) {
        if (count_parts(key, Read::State::Busy) > 0) return false;
        keys_[key].loading = false;
        directory_.unpin(key);
        if (count_parts(key, Read::State::Ready) == 0 && !directory_.pinned(key)) vacate_slot_of(key);
        return true;
    };
    loading_.erase(std::remove_if(loading_.begin(), loading_.end(), finished), loading_.end());
}

// Only guesses and reads left over can be in the way: a pass is no larger than its bank.
void Cache::make_room(int bank, int slots, Lock& lock, const Impatience& impatient) {
    if (directory_.unpinned_slots(bank) >= slots) return;
    drop_guesses(Which::All);
    const auto in_the_way = [&](Key key) {
        const auto& leased = lease_.experts;
        return shape_.bank_of(key) == bank &&
               (shape_.layer_of(key) != layer_ ||
                std::find(leased.begin(), leased.end(), shape_.expert_of(key)) == leased.end());
    };
    for (Key key : loading_) {
        if (in_the_way(key)) supply_.cancel(directory_.slot_of(key));
    }
    for (Key key : loading_) {  // which nobody changes while the route is exclusive
        for (int part = 0; part < parts_of(key) && in_the_way(key); ++part)
            supply_.await(directory_.slot_of(key), part, lock, impatient);
    }
    retire_loads();
}

Directory::Admission Cache::take_slot(Key key) {
    if (directory_.free_slots(shape_.bank_of(key)) == 0) free_a_spent_slot(shape_.bank_of(key));
    const Directory::Admission admission = directory_.admit(key);
    ++stats_.resident[shape_.layer_of(key)];
    if (admission.evicted != kNoKey) note_eviction(admission.evicted);
    return admission;
}

Slot Cache::admit(Key key, bool may_drop_from_ram) {
    const auto [slot, evicted] = take_slot(key);
    keys_[key].from_ram = supply_.in_ram(key);
    supply_.replace(slot, evicted, key, may_drop_from_ram ? &worth_ : nullptr);
    return slot;
}

// The one that leaves is written back before any upload can reach its slot.
Slot Cache::admit_empty(Key key) {
    const bool evicts = directory_.free_slots(shape_.bank_of(key)) == 0;
    const auto [slot, evicted] = take_slot(key);
    supply_.replace_with_empty(slot, evicted, key, &worth_);
    if (evicts) supply_.commit();
    return slot;
}

void Cache::vacate_slot_of(Key key) {
    supply_.replace(directory_.slot_of(key), key, kNoKey, nullptr);
    directory_.remove(key);
    keys_[key].stay = Stay::Settled;
    --stats_.resident[shape_.layer_of(key)];
}

void Cache::note_eviction(Key key) {
    keys_[key].stay = Stay::Settled;
    ++stats_.evictions;
    --stats_.resident[shape_.layer_of(key)];
}

void Cache::fetch(Key key, int part, Urgency urgency) {
    // A place is of use only with all of an expert's parts, and a route in passes reads one.
    const bool may_drop = !(exclusive_ && passes_ > 1) && urgency.priority != Priority::Idle;
    if (supply_.fetch(directory_.slot_of(key), key, part, urgency, may_drop ? &worth_ : nullptr)) note_loading(key);
}

// A prompt touches every layer in turn, and must not push out of the RAM tier what it needs next.
float Cache::worth(Key key) const {
    const float heat = directory_.policy().heat(key);
    if (is_staged(key)) return heat + 2 * kAboveAnyHeat;
    return prompt_ && shape_.layer_of(key) > layer_ ? heat + kAboveAnyHeat : heat;
}

void Cache::note_loading(Key key) {
    if (std::exchange(keys_[key].loading, true)) return;
    directory_.pin(key);
    loading_.push_back(key);
}

int Cache::count_parts(Key key, Read::State state) const {
    int count = 0;
    for (int part = 0; part < parts_of(key); ++part) count += supply_.state(directory_.slot_of(key), part) == state;
    return count;
}

bool Cache::whole(Key key) const {
    return directory_.slot_of(key) != kNoSlot &&
           count_parts(key, Read::State::Empty) + count_parts(key, Read::State::Failed) == 0;
}

Slot Cache::whole_layer(int layer) {
    if (!is_whole_[layer] && has_room_for_all(layer) && stats_.resident[layer] == shape_.experts) {
        const Lock lock(mutex_);
        Key key = shape_.key(layer, 0);
        while (key < shape_.key(layer + 1, 0) && whole(key) && count_parts(key, Read::State::Busy) == 0) ++key;
        if (key < shape_.key(layer + 1, 0)) return kNoSlot;
        supply_.flush({directory_.home_of(layer)});
        is_whole_[layer] = true;
    }
    return is_whole_[layer] ? directory_.home_of(layer) : kNoSlot;
}

}  // namespace moe
