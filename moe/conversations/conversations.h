// What happens between two of a server's batches: who takes a turn, where each new request starts from, and what is
// saved. A request that needs the drive waits by itself, while the others go on.
#pragma once

#include "conversations/prompt_store.h"
#include "conversations/turns.h"

namespace moe {

class Conversations {
public:
    // A request is about to be given a seat.
    struct Arrival {
        Seat* seat;
        int shared;                      // with what the seat holds, if it may go on from there, or else 0
        std::vector<Seat*> others = {};  // whose state goes too
    };

    Conversations(Environment& environment, Seats& seats, std::optional<StoreOptions> store, Log log);

    // False while what it would replace is being saved. Seats::offer_again() follows.
    bool admit(const Arrival& arrival);
    // An idle seat is emptied now.
    void purging(Seat& seat);
    // Pauses the requests that are to stay out of the next batch, and no others.
    void before_batch();
    // A request goes on from that many of its seat's tokens.
    void reused(Seat& seat, int tokens);
    void checkpoint_at_user(Seat& seat, Checkpoint checkpoint);

    // Null if it is off.
    const PromptStore* store() const { return store_.get(); }

private:
    struct Start {
        int request;
        std::unique_ptr<Recall> recall = nullptr;
        bool recalled = false;
        int shared = 0;
    };
    struct Round {
        std::vector<Seat*> going;
        bool awaits_drive = false;
    };

    Round decide();
    bool make_way(const Arrival& arrival);
    bool prepare(Seat& seat);
    bool borrow(Seat& seat);

    Environment& environment_;
    Seats& seats_;
    Turns turns_;
    const std::unique_ptr<PromptStore> store_;
    std::map<Seat*, Start> starts_;
    std::map<const Seat*, int> last_asked_;  // the tokens of each seat's last request
    std::vector<Arrival> turned_away_;
    Round last_;
    uint64_t last_ended_ns_ = 0;
};

}  // namespace moe
