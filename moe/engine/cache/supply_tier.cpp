// An expert's way through the RAM tier. Nothing here waits for the bus but flush(): whoever is about to overwrite a
// slot or a place waits for its last move.
#include "engine/cache/supply.h"

namespace moe {
namespace {

constexpr size_t kFillsAtOnce = 16;
constexpr int kKeysAtOnce = 4096;  // looked at in one hold of the lock

}  // namespace

bool Supply::writes_back(int bank) const {
    return places(bank) > 0 && places(bank) < shape_.keys_in(bank);
}

void Supply::attach(Slot slot, Place& place) {
    slots_[slot].source = &place;
    traffic_[slots_[slot].bank].up.push_back(slot);
}

void Supply::save(Slot slot, Key key, const Worth* worth) {
    const int bank = slots_[slot].bank, count = parts(shape_.layer_of(key));
    // One that was passing through has no place only if it was among the coldest.
    const bool has_lost = !worth && !tier_->in_slot(key) && tier_->free_places(bank) == 0;
    tier_->set_in_slot(key, false);
    if (Place* const source = std::exchange(slots_[slot].source, nullptr)) {
        std::vector<Slot>& up = traffic_[bank].up;
        up.erase(std::find(up.begin(), up.end(), slot));
        filling_.push_back(source);  // which keeps the pin for as long as a read needs it
    }
    if (tier_->places(bank) == 0 || tier_->find(key) || has_lost) return;
    for (int part = 0; part < count; ++part) {
        if (!arrived(slot, part)) return;
    }
    if (tier_->spare_places(bank) == 0 && !traffic_[bank].up.empty()) commit();  // each upload leaves a duplicate
    if (Place* const place = tier_->take(key, worth, false)) traffic_[bank].down.emplace_back(slot, place);
}

bool Supply::fetch_into_tier(Key key, Urgency urgency, const Worth& worth) {
    const bool is_new = !tier_->find(key);
    Place* const place = is_new ? tier_->take(key, &worth, true) : tier_->find(key);
    if (!place) return false;
    if (is_new) filling_.push_back(place);
    for (int part = 0; part < tier_->parts_of(*place); ++part) {
        if (is_new || place->parts[part].state == Read::State::Busy) reader_->want(place->parts[part], urgency);
    }
    return is_new;
}

void Supply::commit() {
    for (size_t bank = 0; bank < traffic_.size(); ++bank) {
        if (!traffic_[bank].down.empty()) download(traffic_[bank], *stores_[bank].bus);
        if (!traffic_[bank].up.empty()) upload(traffic_[bank]);
    }
    const auto filled = [this](Place* place) {
        if (tier_->count(*place, Read::State::Busy) > 0) return false;
        filling_failed_ |= tier_->count(*place, Read::State::Failed) > 0;
        tier_->unpin(*place);
        return true;
    };
    filling_.erase(std::remove_if(filling_.begin(), filling_.end(), filled), filling_.end());
    if (tier_) stats_.ram_resident = tier_->occupied();
}

void Supply::download(Traffic& traffic, Bus& bus) {
    moves_.clear();
    for (const auto& [slot, place] : traffic.down) {
        for (int part = 0; part < tier_->parts_of(*place); ++part)
            moves_.push_back({slots_[slot].local, part, place->parts[part].memory});
    }
    const Bus::Ticket ticket = bus.download(moves_);
    for (const auto& [slot, place] : traffic.down) {
        slots_[slot].last_move = place->last_move = place->filled_by = ticket;
        for (int part = 0; part < tier_->parts_of(*place); ++part) {
            place->parts[part].state = Read::State::Ready;
            stats_.downloaded_bytes += place->parts[part].bytes;
        }
        tier_->unpin(*place);
    }
    traffic.down.clear();
}

void Supply::upload(Traffic& traffic) {
    for (const Slot slot : traffic.up) {
        Place& place = *slots_[slot].source;
        for (int part = 0; part < tier_->parts_of(place); ++part) {
            if (sourced(slot, part) && place.parts[part].state == Read::State::Ready) add_upload(slot, place, part);
        }
    }
    start_uploads();
    const auto served = [this](Slot slot) {
        for (int part = 0; part < tier_->parts_of(*slots_[slot].source); ++part) {
            if (sourced(slot, part) && state(slot, part) == Read::State::Busy) return false;
        }
        filling_.push_back(std::exchange(slots_[slot].source, nullptr));
        return true;
    };
    traffic.up.erase(std::remove_if(traffic.up.begin(), traffic.up.end(), served), traffic.up.end());
}

void Supply::flush(const std::vector<Slot>& slots) {
    Bus::Ticket last = 0;
    for (const Slot slot : slots) last = std::max<Bus::Ticket>(last, slots_[slot].last_move);
    if (slots.empty()) return;
    const Stopwatch stopwatch(*environment_, stats_.copy_wait_ns);
    const BankStore& store = stores_[slots_[slots[0]].bank];
    store.device->flush();
    store.bus->wait(last);
}

uint64_t Supply::lend_tier(uint64_t bytes, const Policy& policy) {
    if (!tier_) return 0;
    commit();
    const uint64_t lent = tier_->lend(bytes, policy);
    stats_.ram_resident = tier_->occupied();
    return lent;
}

// Expert by expert across the layers, so that a tier that cannot hold all serves every layer alike.
bool Supply::fill_tier() {
    if (!tier_) return false;
    commit();
    if (std::exchange(filling_failed_, false)) next_to_fill_ = shape_.keys();  // the drive needs a rest
    for (int left = kKeysAtOnce; left > 0 && filling_.size() < kFillsAtOnce; --left, ++next_to_fill_) {
        if (next_to_fill_ == shape_.keys()) break;
        const int layer = next_to_fill_ % shape_.layers(), expert = next_to_fill_ / shape_.layers();
        const Key key = shape_.key(layer, expert);
        const int bank = shape_.bank_of(key);
        if (expert >= index_->layers[layer].experts || tier_->find(key)) continue;
        // A duplicate's place is worth taking only where the filling can end: otherwise each write-back would push out
        // what was just read. A few stay even then.
        const bool takes_duplicates = tier_->can_hold_the_rest(bank) && tier_->spare_places(bank) > shape_.top_k;
        const bool has_free = tier_->free_places(bank) > 0;
        if (!(tier_->in_slot(key) ? has_free && !writes_back(bank) : has_free || takes_duplicates)) continue;
        Place& place = *filling_.emplace_back(tier_->take_spare(key));
        for (int part = 0; part < parts(layer); ++part) reader_->want(place.parts[part], {Priority::Idle});
        ++stats_.ram_filled;
    }
    reader_->kick();
    if (next_to_fill_ < shape_.keys() || !filling_.empty()) return true;
    next_to_fill_ = 0;
    return false;
}

}  // namespace moe
