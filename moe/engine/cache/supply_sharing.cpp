// Experts that are used where they lie in the RAM tier, and the uploads of their parts that the cache asks for.
#include "engine/cache/supply.h"

namespace moe {

Supply::Place* Supply::hold(Key key, const Worth& worth, bool in_use) {
    if (!tier_) return nullptr;
    if (!traffic_[shape_.bank_of(key)].down.empty()) commit();  // or the place of one just evicted would look empty
    Place* const place = tier_->find(key);
    if (place) tier_->pin(*place);
    return place ? place : tier_->take(key, &worth, in_use);
}

bool Supply::fetch(Place& place, int part, Urgency urgency) {
    if (place.parts[part].state == Read::State::Ready) return false;
    reader_->want(place.parts[part], urgency);
    return true;
}

void Supply::let_go(Place& place, bool cancels) {
    for (Read& read : place.parts) {
        if (cancels && read.state == Read::State::Busy) reader_->cancel(read);
    }
    tier_->count(place, Read::State::Busy) > 0 ? filling_.push_back(&place) : tier_->unpin(place);
}

uint64_t Supply::progress_in_ram(Key key) {
    const Place& place = *tier_->find(key);
    uint64_t bytes = 0;
    for (int part = 0; part < tier_->parts_of(place); ++part) bytes += reader_->progress(place.parts[part]);
    return bytes;
}

const uint8_t* Supply::require(Place& place, int part, const Impatience& impatient) {
    place.bus->wait_for_own(place.filled_by);
    reader_->require(place.parts[part], impatient);
    return place.parts[part].memory;
}

void Supply::add_upload(Slot slot, Place& place, int part) {
    uploads_.push_back({slot, &place, part});
}

BusClock::Run Supply::start_uploads() {
    if (uploads_.empty()) return {};
    moves_.clear();
    uint64_t bytes = 0;
    for (const auto& [slot, place, part] : uploads_) {
        moves_.push_back({slots_[slot].local, part, place->parts[part].memory});
        bytes += place->parts[part].bytes;
    }
    const int bank = slots_[uploads_[0].slot].bank;
    const auto clear = [](std::vector<Upload>* uploads) { uploads->clear(); };
    const std::unique_ptr<std::vector<Upload>, decltype(clear)> cleared(&uploads_, clear);
    const BusClock::Run run = clock_of(bank).upload(*stores_[bank].bus, moves_, bytes, *environment_);
    for (const auto& [slot, place, part] : uploads_) {
        slots_[slot].last_move = place->last_move = run.ticket;
        read_of(slot, part).state = Read::State::Ready;
    }
    stats_.uploaded_bytes += bytes;
    return run;
}

void Supply::await_upload(int bank, const BusClock::Run& run, std::mutex& mutex) {
    if (run.ticket == 0) return;
    Bus& bus = *stores_[bank].bus;
    const bool waits = !bus.has_landed(run.ticket);
    const uint64_t start = now_ns();
    bus.wait_for_own(run.ticket);
    const uint64_t end = now_ns();
    stats_.copy_wait_ns += end - start;
    if (!waits) return;
    const Lock lock(mutex);
    clock_of(bank).landed(run, end);
}

double Supply::bus_backlog_ns(int bank) {
    return index_ ? clock_of(bank).backlog_ns(*stores_[bank].bus, now_ns()) : 0;
}

}  // namespace moe
