#include "core/cache.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace moe {
namespace {

constexpr uint64_t kPatienceStepNs = 50'000'000;

// std::stable_partition allocates.
template <class Predicate>
void move_to_front(std::vector<int32_t>& items, std::vector<int32_t>& scratch, Predicate first) {
    scratch.clear();
    size_t kept = 0;
    for (const int32_t item : items) (first(item) ? items[kept++] : scratch.emplace_back()) = item;
    std::copy(scratch.begin(), scratch.end(), items.begin() + kept);
}

}  // namespace

Cache::Cache(const Index& index, const Layout& layout, Stores stores, const Settings& settings,
             const DriveFactory& drive, Stats& stats, Log log)
    : index_(index),
      layout_(layout),
      shape_(layout.shape(index)),
      stats_(stats),
      stores_(std::move(stores)),
      directory_(shape_, find_policy(settings.policy)->make(shape_, nullptr)),
      reads_(size_t(layout.slots()) * kMaxParts),
      ram_links_(settings.ram_bytes ? shape_.keys() : 0),
      ram_places_(ram_links_.size()),
      is_routed_(index.experts),
      reason_(shape_.keys()),
      is_loading_(shape_.keys()),
      reader_(drive, reader_options(settings), stats, std::move(log)) {
    std::vector<double> outside;  // bytes of each GPU bank's experts that its slots cannot hold
    double all_outside = 0;
    for (const Bank& bank : layout.banks) {
        bank_of_slot_.resize(bank.first_slot + bank.slots, int(outside.size()));
        outside.push_back(
            bank.placement.host ? 0 : double(bank.layers.size() * index.experts - bank.slots) * bank.slot_bytes);
        all_outside += outside.back();
    }
    for (size_t i = 0; settings.ram_bytes && i < outside.size(); ++i) {
        const double bytes = outside[i] * std::min(1.0, settings.ram_bytes / std::max(1.0, all_outside));
        ram_.emplace_back(*stores_[i], index.layers[layout.banks[i].layers[0]], uint64_t(bytes), ram_links_,
                          ram_places_);
    }
    for (auto* list : {&routed_, &scratch_, &lease_.experts, &lease_.slots}) list->reserve(index.experts);
    for (auto* list : {&guesses_, &loading_}) list->reserve(layout.slots());
}

int Cache::route(const Visit& visit) {
    end_lease();
    for (int32_t expert : routed_) is_routed_[expert] = false;
    routed_.clear();
    layer_ = visit.layer;
    prompt_ = visit.prompt;
    directory_.policy().visit(visit);
    // Walked backwards and then reversed, which orders a prompt's experts by their last use.
    for (int i = visit.tokens * visit.top_k; i-- > 0;) {
        const int32_t expert = visit.ids[i];
        if (expert < 0 || is_routed_[expert]) continue;
        is_routed_[expert] = true;
        routed_.push_back(expert);
    }
    std::reverse(routed_.begin(), routed_.end());
    for (int32_t expert : routed_) count(shape_.key(layer_, expert));
    drop_guesses(false);
    retire_loads();
    const int capacity = layout_.bank(layer_).slots;
    return passes_ = std::max(1, (int(routed_.size()) + capacity - 1) / capacity);
}

void Cache::count(Key key) {
    const Reason reason = std::exchange(reason_[key], Reason::None);
    if (directory_.slot_of(key) != kNoSlot) directory_.policy().use(key);
    if (!whole(key) || reason == Reason::Sweep) {
        ++stats_.misses;
    } else if (reason == Reason::Guess) {
        const uint64_t early = progress(key);
        earnings_.useful += early;
        ++(early ? stats_.prefetch_hits : stats_.misses);
    } else {
        ++stats_.hits;
    }
}

const Lease& Cache::acquire(int pass, int part, const Impatience& impatient) {
    if (passes_ == 1 && leased_) return lease_;
    end_lease();
    const auto slot_of = [&](int32_t expert) { return directory_.slot_of(shape_.key(layer_, expert)); };
    if (pass == 0) {
        move_to_front(routed_, scratch_, [&](int32_t expert) { return slot_of(expert) != kNoSlot; });
        if (passes_ == 1)
            move_to_front(routed_, scratch_,
                          [&](int32_t e) { return slot_of(e) != kNoSlot && arrived(slot_of(e), part); });
    }
    const size_t capacity = layout_.bank(layer_).slots, first = pass * capacity;
    const size_t last = std::min(routed_.size(), first + capacity);
    const int bank = layout_.bank_of_layer[layer_];
    lease_.layer = layer_;

    // Residents are pinned before anything is evicted.
    for (const bool resident : {true, false}) {
        if (!resident) make_room(bank, int(last - first - lease_.experts.size()), impatient);
        for (size_t i = first; i < last; ++i) {
            if ((slot_of(routed_[i]) != kNoSlot) != resident) continue;
            const Key key = shape_.key(layer_, routed_[i]);
            if (resident) directory_.pin(key);
            lease_.slots.push_back(resident ? directory_.slot_of(key) : admit(key, !prompt_));
            lease_.experts.push_back(routed_[i]);
        }
    }
    leased_ = true;
    exchange_with_ram(bank);

    const int parts = int(index_.layers[layer_].parts.size());
    for (int turn = -1; turn < (passes_ == 1 ? parts : 0); ++turn) {
        if (turn == part) continue;
        for (int32_t expert : lease_.experts)
            fetch(shape_.key(layer_, expert), turn < 0 ? part : turn, Priority::Demand);
    }
    if (!loading_.empty()) reader_.kick();
    return lease_;
}

const uint8_t* Cache::wait(Slot slot, int part, const Impatience& impatient) {
    const Read& read = read_of(slot, part);
    await(read, impatient);
    if (read.state != Read::State::Ready) throw Error(read.describe_failure());
    return read.data();
}

void Cache::await(const Read& read, const Impatience& impatient) {
    for (uint64_t waited = kPatienceStepNs; !reader_.wait(read, kPatienceStepNs); waited += kPatienceStepNs) {
        if (impatient(waited))
            throw Error(
                format("gave up on a read of %s that stalled for %.1f s", read.shard->path().c_str(), waited / 1e9));
    }
}

void Cache::release() {
    end_lease();
    drop_guesses(true);
    retire_loads();
}

void Cache::end_lease() {
    for (int32_t expert : lease_.experts) {
        const Key key = shape_.key(lease_.layer, expert);
        if (is_loading_[key]) cancel(key);  // only a failed batch leaves reads behind
        directory_.unpin(key);
    }
    lease_.experts.clear();
    lease_.slots.clear();
    leased_ = false;
}

void Cache::prefetch(int layer, const int32_t* experts, size_t count, Reason reason) {
    retire_loads();
    const int bank = layout_.bank_of_layer[layer];
    const size_t first = guesses_.size();
    for (size_t i = 0; i < count; ++i) {
        const Key key = shape_.key(layer, experts[i]);
        if (directory_.slot_of(key) != kNoSlot) continue;
        // Some slots stay unpinned, so that the next miss need not wait for a guess to be called off.
        const int spare =
            reason == Reason::Refill ? directory_.free_slots(bank) : directory_.unpinned_slots(bank) - index_.top_k;
        if (spare <= 0) break;
        admit(key, reason == Reason::Guess);
        reason_[key] = reason;
        guesses_.push_back(key);
    }
    if (guesses_.size() == first) return;
    exchange_with_ram(bank);
    for (size_t i = first; i < guesses_.size(); ++i) {
        for (int part = 0; part < parts_of(guesses_[i]); ++part) {
            fetch(guesses_[i], part, reason == Reason::Sweep ? Priority::Sweep : Priority::Guess);
        }
    }
    reader_.kick();
    if (reason == Reason::Guess) stats_.prefetched += guesses_.size() - first;
    if (reason != Reason::Refill) return;
    stats_.refilled += guesses_.size() - first;
    for (; guesses_.size() > first; guesses_.pop_back()) {  // no route will judge these
        reason_[guesses_.back()] = Reason::None;
        directory_.unpin(guesses_.back());
    }
}

// A guess stays pinned until its layer's route is known.
void Cache::drop_guesses(bool all) {
    const auto judged = [&](Key key) {
        if (!all && shape_.layer_of(key) != layer_) return false;
        const Reason reason = std::exchange(reason_[key], Reason::None);  // None if the route used it
        if (reason == Reason::Guess) {
            ++stats_.prefetch_wasted;
            earnings_.wasted += progress(key);
        }
        if (reason != Reason::None) cancel(key);
        directory_.unpin(key);
        return true;
    };
    guesses_.erase(std::remove_if(guesses_.begin(), guesses_.end(), judged), guesses_.end());
}

void Cache::cancel(Key key) {
    for (int part = 0; part < parts_of(key); ++part) {
        Read& read = read_of(directory_.slot_of(key), part);
        if (read.state == Read::State::Busy) reader_.cancel(read);
    }
}

void Cache::retire_loads() {
    const auto finished = [&](Key key) {
        if (count_parts(key, Read::State::Busy) > 0) return false;
        is_loading_[key] = false;
        directory_.unpin(key);
        if (count_parts(key, Read::State::Ready) == 0 && !directory_.pinned(key)) {
            directory_.remove(key);
            --stats_.resident[shape_.layer_of(key)];
        }
        return true;
    };
    loading_.erase(std::remove_if(loading_.begin(), loading_.end(), finished), loading_.end());
}

// Only guesses and reads left over can be in the way: a pass is no larger than its bank.
void Cache::make_room(int bank, int slots, const Impatience& impatient) {
    if (directory_.unpinned_slots(bank) >= slots) return;
    drop_guesses(true);
    const auto in_the_way = [&](Key key) {
        const auto& leased = lease_.experts;
        return shape_.bank_of(key) == bank &&
               (shape_.layer_of(key) != layer_ ||
                std::find(leased.begin(), leased.end(), shape_.expert_of(key)) == leased.end());
    };
    for (Key key : loading_) {
        if (in_the_way(key)) cancel(key);
    }
    for (Key key : loading_) {
        for (int part = 0; part < parts_of(key) && in_the_way(key); ++part)
            await(read_of(directory_.slot_of(key), part), impatient);
    }
    retire_loads();
}

Slot Cache::admit(Key key, bool may_drop_from_ram) {
    const auto [slot, evicted] = directory_.admit(key);
    const int layer = shape_.layer_of(key), bank = bank_of_slot_[slot], local = slot - layout_.banks[bank].first_slot;
    const bool in_ram = !ram_.empty() && ram_[bank].holds(key);
    if (in_ram) {
        ram_[bank].raise(key, local);
        ++stats_.ram_hits;
    }
    ++stats_.resident[layer];
    if (evicted != kNoKey) {
        ++stats_.evictions;
        --stats_.resident[shape_.layer_of(evicted)];
        // A prompt touches every expert in turn, which would leave the tier with none that it needs next.
        if (!ram_.empty() && count_parts(key, Read::State::Ready) == parts_of(key))
            ram_[bank].lower(evicted, local, may_drop_from_ram);
    }
    for (int i = 0; i < parts_of(key); ++i) {
        const Part& part = index_.layers[layer].parts[i];
        Read& read = read_of(slot, i);
        read.shard = index_.shards[part.tensor.shard].get();
        read.offset = part.offset(shape_.expert_of(key));
        read.bytes = part.bytes;
        read.blocks = stores_[bank]->blocks(local, i);
        read.state = in_ram ? Read::State::Ready : Read::State::Empty;
    }
    return slot;
}

void Cache::exchange_with_ram(int bank) {
    if (!ram_.empty()) ram_[bank].exchange();
}

void Cache::fetch(Key key, int part, Priority priority) {
    Read& read = read_of(directory_.slot_of(key), part);
    if (read.state == Read::State::Ready) return;
    reader_.want(read, priority);
    if (std::exchange(is_loading_[key], true)) return;
    directory_.pin(key);
    loading_.push_back(key);
}

Reader::Options Cache::reader_options(const Settings& settings) {
    const auto locate = [this](const Read& read) {
        const int position = int(&read - reads_.data()), slot = position / kMaxParts, bank = bank_of_slot_[slot];
        return std::tuple(stores_[bank].get(), slot - layout_.banks[bank].first_slot, position % kMaxParts);
    };
    const Reader::Sink write = [locate](const Read& read, uint64_t at, const uint8_t* data, size_t size) {
        const auto [store, slot, part] = locate(read);
        store->write(slot, part, at, data, size);
    };
    const auto finish = [locate](const Read& read) {
        const auto [store, slot, part] = locate(read);
        store->finish(part, read.data());
    };
    const bool copies =
        std::any_of(layout_.banks.begin(), layout_.banks.end(), [](const Bank& b) { return !b.placement.host; });
    return {settings.reads_in_flight, chunk_bytes(settings, index_.largest_part(), index_.alignment()),
            copies ? write : nullptr, finish};
}

int Cache::count_parts(Key key, Read::State state) const {
    int count = 0;
    for (int part = 0; part < parts_of(key); ++part) count += read_of(directory_.slot_of(key), part).state == state;
    return count;
}

bool Cache::whole(Key key) const {
    return directory_.slot_of(key) != kNoSlot &&
           count_parts(key, Read::State::Empty) + count_parts(key, Read::State::Failed) == 0;
}

bool Cache::holds(int layer, int expert) const {
    return whole(shape_.key(layer, expert));
}

uint64_t Cache::progress(Key key) {
    uint64_t bytes = 0;
    for (int part = 0; part < parts_of(key); ++part) bytes += reader_.progress(read_of(directory_.slot_of(key), part));
    return bytes;
}

}  // namespace moe
