#include "conversations/schedule/cell_queue.h"

#include <algorithm>

namespace moe {
namespace {

using Phase = SeatRequest::Phase;

constexpr int kMostTriesToResume = 3;

bool can_wait(const SeatRequest& request) {
    return request.phase == Phase::Starting || (request.phase != Phase::Following && request.may_park);
}

}  // namespace

void CellQueue::seated(const Seat& seat, const std::vector<Seat*>& idle_for_children) {
    seatings_[&seat] = ++last_seating_;
    for (const Seat* other : idle_for_children) seatings_[other] = last_seating_;
}

std::vector<Seat*> CellQueue::take(const std::function<bool(Seat&)>& may_purge,
                                   const std::function<void(Seat&)>& parking) {
    for (auto each = parked_.begin(); each != parked_.end();) {
        const std::optional<SeatRequest> request = each->first->request();
        each = request && request->id == each->second.request ? std::next(each) : parked_.erase(each);
    }
    const std::vector<Claim> claims = deal(parking);
    int64_t claimed = 0, held = 0;
    for (const Claim& claim : claims) {
        claimed += claim.cells;
        held += claim.seat->cells();
    }
    const int in_the_way = cells_not_to_be_purged(claimed, may_purge);
    std::vector<Seat*> going;
    for (const auto& [seat, cells, goes] : claims) {
        const int more = std::max(0, cells - seat->cells());
        if (!goes || (in_the_way && in_the_way + held + more > seats_.shared_cells())) continue;
        held += more;
        if (!parked_.count(seat) || resume(*seat)) going.push_back(seat);
    }
    return going;
}

std::vector<CellQueue::Claim> CellQueue::deal(const std::function<void(Seat&)>& parking) {
    std::vector<std::tuple<bool, Age, Seat*>> order;
    for (Seat* seat : seats_.all()) {
        if (const auto request = seat->request()) order.emplace_back(can_wait(*request), age_of(*seat), seat);
    }
    std::sort(order.begin(), order.end());

    const int all = seats_.shared_cells();
    std::vector<Claim> claims;
    int64_t used = 0;
    bool queue_formed = false;
    for (const auto& [may_wait, age, seat] : order) {
        const SeatRequest request = *seat->request();
        const bool starting = request.phase == Phase::Starting, joining = starting || parked_.count(seat);
        if (request.phase == Phase::Following && seat->cells()) seat->clear();
        const bool twin = starting && has_twin(*seat, claims);
        const auto needed = [&, seat = seat] { return twin ? seat->cells() : cells_needed(*seat, claims); };
        // With room to generate in, or it would be parked at once.
        const int margin = joining && !twin && !request.too_long ? std::min(1024, all / 16) : 0;
        const auto crowded = [&] {
            return all && used && needed() && (used + needed() + margin > all || (margin && queue_formed));
        };
        // What the seat's last request has left is in the way too, until this one starts.
        if (may_wait && starting && crowded() && seat->tokens() && seat->shared() < kFewestShared) seat->clear();
        if (may_wait && crowded()) {
            queue_formed |= !twin;
            parking(*seat);
            park(*seat);
            continue;
        }
        used += needed();
        claims.push_back({seat, needed(), !twin});
    }
    return claims;
}

CellQueue::Age CellQueue::age_of(const Seat& seat) const {
    return {seatings_.count(&seat) ? seatings_.at(&seat) : 0, seat.request()->id};
}

int CellQueue::cells_needed(const Seat& seat, const std::vector<Claim>& older) const {
    const SeatRequest request = *seat.request();
    const int held = parked_.count(&seat) ? parked_.at(&seat).tokens : seat.cells();
    if (request.phase == Phase::Following || request.too_long) return held;
    const auto has_its_prompt = [&](const Claim& claim) {
        return shares_prompt(*claim.seat) && claim.seat->request()->family == request.family;
    };
    const bool counted = shares_prompt(seat) && std::any_of(older.begin(), older.end(), has_its_prompt);
    return std::max(request.tokens, held) + 1 + request.drafted - (counted ? request.tokens : 0);
}

bool CellQueue::shares_prompt(const Seat& seat) const {
    const SeatRequest request = *seat.request();
    const auto parked = once_parked_.find(&seat);
    return request.family >= 0 && request.phase == Phase::Generating &&
           (parked == once_parked_.end() || parked->second != request.id);
}

bool CellQueue::has_twin(const Seat& seat, const std::vector<Claim>& older) const {
    const SeatRequest request = *seat.request();
    if (!request.cached || !request.may_borrow || seat.cells() > seat.tokens()) return false;
    return std::any_of(older.begin(), older.end(), [&](const Claim& claim) {
        const SeatRequest other = *claim.seat->request();
        const bool computing = claim.goes && (other.phase == Phase::Starting || other.phase == Phase::Prompt);
        if (!computing || age_of(*claim.seat) > age_of(seat) || !other.cached) return false;
        const int shared = seat.asks_like(*claim.seat);
        const int own = parked_.count(&seat) ? parked_.at(&seat).shared : seat.shared();
        return shared >= kFewestShared + own && 2 * shared >= other.tokens;
    });
}

// The server purges them in order, so one that has to stay keeps the later ones too.
int CellQueue::cells_not_to_be_purged(int64_t claimed, const std::function<bool(Seat&)>& may_purge) const {
    int idle = 0;
    for (const Seat* seat : seats_.all()) idle += seat->request() ? 0 : seat->cells();
    for (Seat* seat : seats_.all()) {
        if (!seats_.shared_cells() || claimed + idle <= seats_.shared_cells()) break;
        if (seat->request() || !seat->cells()) continue;
        if (!may_purge(*seat)) return idle;
        idle -= seat->cells();
    }
    return 0;
}

void CellQueue::make_room(int cells) {
    const auto fits = [&] {
        int64_t used = cells;
        for (const Seat* seat : seats_.all()) used += seat->cells();
        return used <= seats_.shared_cells();
    };
    while (seats_.shared_cells() && !fits() && seats_.purge_idle()) {
    }
}

void CellQueue::park(Seat& seat) {
    if (parked_.count(&seat)) return;
    Parking parking{seat.request()->id, seat.tokens(), seat.shared(), nullptr};
    if (seat.request()->phase == Phase::Generating) once_parked_[&seat] = parking.request;
    try {
        if (seat.tokens()) parking.state = seat.park();
    } catch (const Error& error) {
        lose(seat, error);
        parking.tokens = parking.shared = 0;
    }
    log_(format("seat %d is waiting for its turn, with %d tokens parked", seat.number(), parking.tokens));
    seat.clear();
    parked_.emplace(&seat, std::move(parking));
}

bool CellQueue::resume(Seat& seat) {
    Parking& parking = parked_.at(&seat);
    try {
        make_room(parking.tokens);
        if (parking.state) parking.state->restore();
    } catch (const Error& error) {
        seat.clear();
        if (++parking.failures < kMostTriesToResume) return false;
        lose(seat, error);
    }
    parked_.erase(&seat);
    return true;
}

void CellQueue::lose(Seat& seat, const Error& error) {
    log_(format("seat %d will compute its state again, since it could not be parked: %s", seat.number(), error.what()));
    seat.request()->phase == Phase::Starting ? seat.clear() : seat.start_over();
}

}  // namespace moe
