// What the cache fetches before it is asked for, and what it tells those who decide that.
#include "engine/cache/cache.h"

namespace moe {
namespace {

// Of what a wrong guess in a slot costs. This one takes a drive that would idle, and the place of the coldest expert.
constexpr double kWasteInRam = 0.1;

}  // namespace

bool Cache::prefetch(int layer, const std::vector<int32_t>& experts, Reason reason, Foresight foresight) {
    const Lock lock(mutex_);
    if (exclusive_ || routed_at_[layer] > foresight.made) return false;
    retire_loads();
    const int bank = shape_.bank_of_layer[layer];
    const auto is_absent = [&](Key key) { return directory_.slot_of(key) == kNoSlot; };
    for (const int32_t expert : experts) {
        const Key key = shape_.key(layer, expert);
        const bool room = directory_.unpinned_slots(bank) > directory_.capacity(bank) / 2 + shape_.top_k;
        if (reason == Reason::Guess && room) keep(key);
    }
    const Priority priority = foresight.long_shot || reason == Reason::Refill ? Priority::Idle
                              : reason == Reason::Sweep                       ? Priority::Sweep
                                                                              : Priority::Guess;
    const Urgency urgency{priority, foresight.made + foresight.ahead};
    const bool to_tier = reason == Reason::Sweep && is_staged(shape_.key(layer, 0)) && supply_.places(bank) > 0;
    // In so small a bank each micro-batch would have to call off the reads for the next.
    const bool only_to_tier = to_tier && directory_.capacity(bank) < shape_.experts;
    const bool into_ram = reason == Reason::Guess && (cpu_helps_[layer] || foresight.long_shot || !foresight.is_last);
    bool reads = to_tier;
    size_t counted_before = 0;
    admitted_.clear();
    for (const int32_t expert : experts) {
        const Key key = shape_.key(layer, expert);
        if (into_ram && is_absent(key) && !supply_.in_ram(key) && guess_into_ram(key, urgency, foresight.long_shot)) {
            reads = true;
            continue;
        }
        if (to_tier && foresight.long_shot && is_absent(key)) {
            sweep_into_ram(key, urgency);
            continue;
        }
        if (reason == Reason::Guess && cpu_helps_[layer] && is_absent(key) && supply_.in_ram(key)) continue;
        // Some slots stay unpinned, so that the next miss need not wait for a guess to be called off.
        const int spare =
            reason == Reason::Refill ? directory_.free_slots(bank) : directory_.unpinned_slots(bank) - shape_.top_k;
        if (is_absent(key) && (spare <= 0 || only_to_tier)) {
            if (!to_tier) break;
            keys_[key].swept_into_ram = false;
            keys_[key].owed |= supply_.fetch_into_tier(key, urgency, worth_);
            continue;
        }
        // An earlier guess that was called off may have left a part of it.
        const bool resumed =
            reason != Reason::Refill && !is_absent(key) && keys_[key].reason == Reason::Kept && !whole(key);
        if (resumed) {
            keys_[key].reason = reason;
        } else if (is_absent(key)) {
            admit(key, reason != Reason::Refill);
            keys_[key].swept_into_ram = false;
            if (reason != Reason::Refill) hold(key, reason);
            if (reason == Reason::Sweep) pass_through(key);
            if (reason == Reason::Guess && std::exchange(keys_[key].guessed_into_ram, false)) {  // it is the same guess
                keys_[key].from_ram = false;
                ++counted_before;
            }
        } else {
            // A refill asks only once, so it completes what a guess began, and keeps that from being called off.
            if (reason == Reason::Refill && keys_[key].reason == Reason::Guess) keys_[key].reason = Reason::Kept;
            const bool asks = keys_[key].loading || reason == Reason::Refill;
            for (int part = 0; asks && part < parts_of(key); ++part) fetch(key, part, urgency);  // or sooner
            continue;
        }
        keys_[key].long_shot = foresight.long_shot;
        admitted_.push_back(key);
    }

    supply_.commit();
    for (const Key key : admitted_) {
        for (int part = 0; part < parts_of(key); ++part) fetch(key, part, urgency);
        if (reason == Reason::Refill) directory_.unpin(key);  // no route will judge it
    }
    if (!loading_.empty() || reads) supply_.kick();
    if (reason == Reason::Guess) stats_.prefetched += admitted_.size() - counted_before;
    if (reason == Reason::Refill) stats_.refilled += admitted_.size();
    return true;
}

// False if the tier has no place for it.
bool Cache::guess_into_ram(Key key, Urgency urgency, bool long_shot) {
    RamTier::Place* const place = supply_.hold(key, worth_, !long_shot);
    if (!place) return false;
    for (int part = 0; part < parts_of(key); ++part) supply_.fetch(*place, part, urgency);
    if (std::exchange(keys_[key].guessed_into_ram, true)) return supply_.let_go(*place, false), true;
    keys_[key].from_ram = false;
    keys_[key].long_shot = long_shot;
    guesses_.push_back({key, now_, place});
    ++stats_.prefetched;
    return true;
}

// Only what a route names crosses the bus.
void Cache::sweep_into_ram(Key key, Urgency urgency) {
    RamTier::Place* const place = supply_.has_place(key) ? nullptr : supply_.hold(key, worth_, false);
    if (!place) return;
    for (int part = 0; part < parts_of(key); ++part) supply_.fetch(*place, part, urgency);
    keys_[key].swept_into_ram = keys_[key].owed = true;
    guesses_.push_back({key, now_, place});
}

bool Cache::refill(const HotExpert& hot) {
    Lock lock(mutex_);
    if (hot.heat > 0) directory_.policy().restore_heat(shape_.key(hot.layer, hot.expert), hot.heat);
    lock.unlock();
    return prefetch(hot.layer, {hot.expert}, Reason::Refill, {now_, 0});
}

bool Cache::fill_tier() {
    const Lock lock(mutex_);
    return supply_.fill_tier();
}

void Cache::stage(int first, int end) {
    const Lock lock(mutex_);
    staged_first_ = shape_.key(first, 0);
    staged_end_ = shape_.key(end, 0);
    drop_guesses(Which::Unstaged);
    judge_passed();
    for (Key key = staged_first_; key < staged_end_; ++key) keep(key);
}

void Cache::keep(Key key) {
    if (directory_.slot_of(key) == kNoSlot || keys_[key].held) return;
    directory_.pin(key);
    hold(key, Reason::Kept);
}

// Takes over a pin.
void Cache::hold(Key key, Reason reason) {
    keys_[key].reason = reason;
    keys_[key].held = true;
    guesses_.push_back({key, now_});
}

void Cache::drop_guesses_if(const std::function<bool(const Held&)>& goes) {
    const auto dropped = [&](const Held& held) {
        if (!goes(held)) return false;
        const Key key = held.key;
        if (held.place) {
            const bool is_wasted = std::exchange(keys_[key].guessed_into_ram, false);
            stats_.prefetch_wasted += is_wasted;
            if (is_wasted && !keys_[key].long_shot)
                earnings_.wasted += uint64_t(kWasteInRam * supply_.progress_in_ram(key));
            const bool is_unused = std::exchange(keys_[key].swept_into_ram, false);
            keys_[key].owed &= !is_unused;
            supply_.let_go(*held.place, is_wasted || is_unused);
            return true;
        }
        const Reason reason = std::exchange(keys_[key].reason, Reason::None);  // None if the route used it
        if (reason == Reason::Guess) {
            ++stats_.prefetch_wasted;
            if (!keys_[key].long_shot) earnings_.wasted += progress(key);
        }
        if (reason == Reason::Guess || reason == Reason::Sweep) supply_.cancel(directory_.slot_of(key));
        keys_[key].held = false;
        directory_.unpin(key);
        return true;
    };
    guesses_.erase(std::remove_if(guesses_.begin(), guesses_.end(), dropped), guesses_.end());
}

void Cache::drop_guesses(Which which) {
    drop_guesses_if([&](const Held& held) {
        const bool forgotten = now_ > held.since + 2 * shape_.layers();  // its layer is not in these batches' graph
        if (which != Which::All && is_staged(held.key)) return false;
        return which != Which::Judged || forgotten || shape_.layer_of(held.key) == layer_;
    });
}

void Cache::narrow(int layer, const uint8_t* used) {
    const Lock lock(mutex_);
    drop_guesses_if(
        [&](const Held& held) { return shape_.layer_of(held.key) == layer && !used[shape_.expert_of(held.key)]; });
}

void Cache::survey(int layer, std::vector<Prospect>& prospects) {
    const Lock lock(mutex_);
    prospects.clear();
    for (Key key = shape_.key(layer, 0); key < shape_.key(layer + 1, 0); ++key) {
        const Whereabouts elsewhere = supply_.in_ram(key) ? Whereabouts::Ram : Whereabouts::Drive;
        prospects.push_back({whole(key) ? Whereabouts::Slot : elsewhere, directory_.policy().heat(key)});
    }
}

HotSet Cache::residents() {
    const Lock lock(mutex_);
    HotSet experts;
    for (Slot slot = 0; slot < directory_.slots(); ++slot) {
        const Key key = directory_.key_in(slot);
        if (key != kNoKey)
            experts.push_back({shape_.layer_of(key), shape_.expert_of(key), directory_.policy().heat(key)});
    }
    return experts;
}

Cache::Holdings Cache::holdings() const {
    const Lock lock(mutex_);
    Holdings held;
    for (int bank = 0; bank < int(shape_.capacity.size()); ++bank) held.places += supply_.places(bank);
    for (Key key = 0; key < shape_.keys(); ++key)
        held.experts += directory_.slot_of(key) != kNoSlot || supply_.has_place(key);
    return held;
}

int Cache::loading() {
    const Lock lock(mutex_);
    if (!exclusive_) retire_loads();
    return int(loading_.size());
}

Cache::Earnings Cache::earnings() {
    const Lock lock(mutex_);
    return earnings_;
}

}  // namespace moe
