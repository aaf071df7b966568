// Where the CPU helps a card, an expert is used where it lies in the RAM tier, and a slot has to be earned.
#include "engine/cache/cache.h"

namespace moe {
namespace {

constexpr int kCandidatesOfLayer = 2;
// A move costs about what a miss does, so an expert must be expected back this many times as soon as the one that
// leaves.
constexpr float kMargin = 2, kMarginWithWriteBack = 4;
// And within about three tokens: after a prompt, nearly any expert would outlive those that it has left in the slots.
constexpr float kLeastHeatWithWriteBack = 0.3f;

}  // namespace

// Moves the experts that take no slot for now to the end of routed_.
void Cache::lease_in_ram() {
    const int bank = shape_.bank_of_layer[layer_], parts = supply_.parts(layer_);
    const uint64_t now = supply_.now_ns();
    const Rate& bus = supply_.bus_rate(bank);
    std::vector<Lease::InRam>& in_ram = lease_.in_ram;
    // Those that have a place are pinned before any is given another's.
    for (const bool has_place : {true, false}) {
        for (const int32_t expert : routed_) {
            const Key key = shape_.key(layer_, expert);
            if (directory_.slot_of(key) != kNoSlot || supply_.has_place(key) != has_place ||
                is_routed_[expert] == kJudged)
                continue;
            is_routed_[expert] = kJudged;
            if (!split_.offers(!parts || supply_.in_ram(key), bus, now)) continue;
            RamTier::Place* const place = supply_.hold(key, worth_, true);
            if (place || !parts) in_ram.push_back({expert, place, kNoSlot, parts});
        }
    }
    const auto stays = [&](int32_t expert) {
        return std::none_of(in_ram.begin(), in_ram.end(),
                            [&](const Lease::InRam& each) { return each.expert == expert; });
    };
    routed_.erase(std::remove_if(routed_.begin(), routed_.end(), std::not_fn(stays)), routed_.end());
    for (const Lease::InRam& each : in_ram) routed_.push_back(each.expert);
}

// Once the other experts have their slots.
void Cache::split_lease() {
    const int bank = shape_.bank_of_layer[layer_], parts = supply_.parts(layer_);
    std::vector<Lease::InRam>& in_ram = lease_.in_ram;
    const auto key_of = [&](const Lease::InRam& each) { return shape_.key(layer_, each.expert); };
    const auto landing =
        std::partition(in_ram.begin(), in_ram.end(), [&](auto& each) { return supply_.in_ram(key_of(each)); });
    std::sort(in_ram.begin(), landing, [&](const Lease::InRam& a, const Lease::InRam& b) {
        return std::pair(directory_.policy().heat(key_of(a)), a.expert) >
               std::pair(directory_.policy().heat(key_of(b)), b.expert);
    });
    uint64_t unread = 0;
    for (auto each = landing; parts && each != in_ram.end(); ++each)
        unread += supply_.bytes(layer_) - supply_.progress_in_ram(key_of(*each));
    const uint64_t last = parts ? supply_.bytes(layer_, parts - 1) : 0;
    const Split::Choice choice =
        split_.choose({int(landing - in_ram.begin()), int(in_ram.end() - landing), supply_.bytes(layer_) - last, last,
                       supply_.drive_ns_for(unread), supply_.bus_backlog_ns(bank), directory_.unpinned_slots(bank),
                       directory_.free_slots(bank)},
                      supply_.bus_rate(bank), supply_.now_ns());

    for (int i = 0; i < int(in_ram.size()); ++i) {
        if (i < choice.whole + choice.last_only) {
            in_ram[i].slot = admit_empty(key_of(in_ram[i]));
            in_ram[i].first_sent = i < choice.whole ? 0 : parts - 1;
        }
        if (i < choice.whole) continue;
        ++stats_.cpu_computed;
        const Key key = key_of(in_ram[i]);
        candidates_.erase(std::remove(candidates_.begin(), candidates_.end(), key), candidates_.end());
        candidates_.push_back(key);
    }
    const size_t most = kCandidatesOfLayer * shape_.layers() + in_ram.size();
    candidates_.erase(candidates_.begin(), candidates_.end() - std::min(candidates_.size(), most));
    unsent_ = choice.whole + choice.last_only > 0;
}

void Cache::send() {
    if (!std::exchange(unsent_, false)) return;
    const Lock lock(mutex_);
    const int last = supply_.parts(layer_) - 1;
    for (const bool is_last : {false, true}) {
        for (const Lease::InRam& each : lease_.in_ram) {
            for (int part = is_last ? last : 0; part < last + is_last; ++part) {
                if (part >= each.first_sent) supply_.add_upload(each.slot, *each.place, part);
            }
        }
        sent_[is_last] = supply_.start_uploads();
    }
}

void Cache::await_sent(Parts parts) {
    const BusClock::Run run = std::exchange(sent_[parts.end == supply_.parts(layer_)], {});
    supply_.await_upload(shape_.bank_of_layer[layer_], run, mutex_);
}

// A slot that has only a part of its expert was a loan.
void Cache::end_lease_in_ram() {
    for (const auto& [expert, place, slot, first_sent] : lease_.in_ram) {
        const Key key = shape_.key(lease_.layer, expert);
        if (slot != kNoSlot) directory_.unpin(key);
        if (slot != kNoSlot && !whole(key) && !directory_.pinned(key)) vacate_slot_of(key);
        if (place) supply_.let_go(*place, true);  // only a failed batch leaves reads behind
    }
    lease_.in_ram.clear();
    unsent_ = false;
    sent_[0] = sent_[1] = {};
}

int Cache::slots_on_loan() const {
    return int(std::count_if(lease_.in_ram.begin(), lease_.in_ram.end(), [&](const Lease::InRam& each) {
        return each.slot != kNoSlot && !whole(shape_.key(layer_, each.expert));
    }));
}

// The likeliest first, for as long as the bus has nothing better to do.
void Cache::promote() {
    const int bank = shape_.bank_of_layer[layer_], parts = supply_.parts(layer_);
    const auto rank = [&](Key key) {
        const bool can = shape_.bank_of(key) == bank && !keys_[key].loading && (!parts || supply_.in_ram(key));
        return can ? directory_.policy().heat(key) : -1;
    };
    const bool writes_back = supply_.writes_back(bank);
    const float margin = writes_back ? kMarginWithWriteBack : kMargin;
    const double part_ns = supply_.bus_rate(bank).ns_for(supply_.bytes(layer_)) / std::max(1, parts);
    const double spare_ns = split_.spare_ns(supply_.now_ns());
    promoted_.clear();
    for (double backlog_ns = supply_.bus_backlog_ns(bank); !candidates_.empty();) {
        const auto best =
            std::max_element(candidates_.rbegin(), candidates_.rend(), [&](Key a, Key b) { return rank(a) < rank(b); });
        const Key key = *best;
        const float heat = rank(key);
        if (heat < 0 || directory_.unpinned_slots(bank) == 0) break;
        const bool has_slot = directory_.slot_of(key) != kNoSlot;
        const double cost_ns = part_ns * (parts - (has_slot ? count_parts(key, Read::State::Ready) : 0));
        if (backlog_ns > 0 && backlog_ns + cost_ns > spare_ns) break;
        candidates_.erase(std::next(best).base());
        if (whole(key)) continue;
        const bool is_filling = directory_.free_slots(bank) + slots_on_loan() > headroom(bank);
        const bool is_lukewarm = writes_back && heat > 0 && heat < kLeastHeatWithWriteBack;
        if (!is_filling && (is_lukewarm || !directory_.would_outlive(key, margin))) break;
        promoted_.push_back({key, now_, supply_.hold(key, worth_, true)});
        has_slot ? directory_.pin(key) : void(admit_empty(key));
        backlog_ns += cost_ns;
    }
    for (const Held& each : promoted_) {
        const Slot slot = directory_.slot_of(each.key);
        for (int part = 0; part < parts; ++part) {
            if (!arrived(slot, part)) supply_.add_upload(slot, *each.place, part);
        }
    }
    supply_.start_uploads();
    for (const Held& each : promoted_) {
        directory_.unpin(each.key);
        if (each.place) supply_.let_go(*each.place, false);
    }
    stats_.promoted += promoted_.size();
}

}  // namespace moe
