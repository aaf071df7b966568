// Whether replies share their batches or each gets a *solo*, a stretch of batches to itself, and whose that is.
//
// Conversations that decode together evict each other's experts. Solos spare those reads, and cost the compute that a
// batch shares. Each solo begins with another's experts in the slots, so solos are long, and those who wait for theirs
// get a token now and then.
#pragma once

#include <deque>

#include "conversations/schedule/work.h"
#include "conversations/seat.h"

namespace moe {

struct Speaker {
    Seat* seat;
    uint64_t heard_ns;  // when it was last in a batch
};

class Rota {
public:
    // A restless one changes its ways as often as it can.
    explicit Rota(bool restless);

    std::vector<Seat*> pick(const std::vector<Speaker>& replies, uint64_t now_ns);
    // Of the batch that it picked last.
    void note(const Work& batch);

private:
    struct Place {
        Seat* seat;
        int request;
        int head_start;  // batches that it may share with the one whose solo it is
    };

    void line_up(const std::vector<Speaker>& replies);
    std::vector<Seat*> pick_in_solos(const std::vector<Speaker>& replies, uint64_t now_ns);
    void judge_sharing();
    void end_solo();
    // A token's time in solos over its time in shared batches, if solos wait that share as long for experts.
    double cost_of_solos(double waiting) const;
    double waiting_in_solos() const;
    bool spend_credit(double loss, double trial_ns);

    const bool restless_;
    std::deque<Place> line_;  // in solos, the first has one
    bool in_solos_ = false;
    size_t picked_ = 0, picks_ = 0;

    Work trial_, shared_, alone_;  // the solo or the stretch of sharing that is under way, and fading sums
    std::deque<double> waitings_;  // of the last solos: a token's wait over that in a shared batch
    int unsettled_ = 0;            // batches that will still pay for a change to sharing
    double credit_ns_ = 0, last_alone_ns_ = 0, last_of_all_ns_ = 0;
};

}  // namespace moe
