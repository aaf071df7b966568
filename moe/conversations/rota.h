// Whether replies share their batches or take turns, and whose turn it is.
//
// Conversations that decode together evict each other's experts. Turns spare those reads, and cost what a batch shares.
#pragma once

#include "conversations/contest.h"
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
    bool is_turn_over(const std::vector<Speaker>& replies, uint64_t now_ns) const;
    void end_trial();

    const bool restless_;
    Contest contest_;
    size_t crowd_ = 0;
    Work trial_;
    int unsettled_ = 0;  // batches that will still pay for the change to sharing
    Seat* holder_ = nullptr;
    uint64_t turn_began_ns_ = 0, last_batch_ns_ = 0;
};

}  // namespace moe
