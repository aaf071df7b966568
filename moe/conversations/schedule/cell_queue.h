// Which requests go into the next batch, where seats share one context.
//
// Those that do not fit beside the older ones wait, with their state parked on the drive, or else computed again. So
// does one whose prompt another seat is computing: it is usually that of a client who hung up and sent it again.
#pragma once

#include <map>

#include "conversations/seat.h"

namespace moe {

class CellQueue {
public:
    static constexpr int kFewestShared = 256;  // tokens that are worth a wait, a copy or a file

    CellQueue(Seats& seats, Log log) : seats_(seats), log_(std::move(log)) {}

    // A request is as old as its seating, which a replay keeps in order, as it cannot the arrivals.
    void seated(const Seat& seat, const std::vector<Seat*>& idle_for_children);
    // Returns the seats that have the cells to go on. `may_purge` says whether an idle seat may be emptied yet, and
    // `parking` is told of each whose state is about to leave.
    std::vector<Seat*> take(const std::function<bool(Seat&)>& may_purge, const std::function<void(Seat&)>& parking);
    // Purges idle seats until that many more cells are free, as far as that is possible.
    void make_room(int cells);
    bool is_parked(const Seat& seat) const { return parked_.count(&seat); }

private:
    struct Parking {
        int request, tokens, shared;
        std::unique_ptr<Parked> state;
        int failures = 0;
    };
    struct Claim {
        Seat* seat;
        int cells;
        bool goes;
    };

    using Age = std::pair<uint64_t, int>;  // the older is less

    Age age_of(const Seat& seat) const;
    std::vector<Claim> deal(const std::function<void(Seat&)>& parking);
    int cells_needed(const Seat& seat, const std::vector<Claim>& older) const;
    bool shares_prompt(const Seat& seat) const;
    bool has_twin(const Seat& seat, const std::vector<Claim>& older) const;
    int cells_not_to_be_purged(int64_t claimed, const std::function<bool(Seat&)>& may_purge) const;
    void park(Seat& seat);
    bool resume(Seat& seat);
    void lose(Seat& seat, const Error& error);

    Seats& seats_;
    const Log log_;
    std::map<const Seat*, Parking> parked_;
    std::map<const Seat*, int> once_parked_;  // the request, whose cells have been its own since
    std::map<const Seat*, uint64_t> seatings_;
    uint64_t last_seating_ = 0;
};

}  // namespace moe
