// Keeps a request from waiting for as long as others keep coming. The server fills a batch in the order of its seats:
// the first one decides the adapters and the kind of work, and the first prompts take all the room.
#pragma once

#include <map>

#include "conversations/seat.h"

namespace moe {

class Fairness {
public:
    static constexpr int kLongestRun = 16;  // batches of one kind while another waits; a change has its cost
    static constexpr int kMostPassedOver = 4;

    // Those of them that may go into the next batch.
    std::vector<Seat*> pick(const std::vector<Seat*>& ready);

private:
    struct Record {
        int request = -1, tokens = 0;
        uint64_t picked_in = 0;  // the round
        int passed_over = 0;     // rounds in which it was picked, and the batch had no room for it
    };

    void note(const std::vector<Seat*>& ready);
    const Seat* choose_leader(const std::vector<Seat*>& ready);

    std::map<const Seat*, Record> records_;
    uint64_t round_ = 0;
    int run_ = 0;
};

}  // namespace moe
