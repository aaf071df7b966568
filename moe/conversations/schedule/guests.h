// When a host steps aside, for whom, and for how long.
//
// Guests earn a share of the host's time. Each reply gets a token in every aside, and one of them the rest. A short
// prompt and the start of its answer go at once, on credit.
#pragma once

#include <map>
#include <set>

#include "conversations/schedule/rota.h"

namespace moe {

class Guests {
public:
    struct Waiting {
        std::vector<Speaker> replies;
        std::vector<Seat*> short_prompts;
        bool more_soon = false;

        bool any() const { return !replies.empty() || !short_prompts.empty() || more_soon; }
    };

    // For one batch of a host's. Restless ones want every aside that they can get.
    Guests(const Waiting& waiting, uint64_t now_ns, bool restless);

    bool want_aside(double share, bool news, uint64_t now_ns);
    void begin_aside();
    // Null ends the aside.
    Seat* next(const Waiting& waiting, uint64_t now_ns);

private:
    Seat* pick(const Waiting& waiting, uint64_t now_ns);
    Seat* pick_further(const Waiting& waiting);
    void begin_serving();
    void note(const Waiting& waiting);
    bool may_borrow() const;
    uint64_t patience_ns() const;

    const bool restless_;
    uint64_t counted_ns_, served_ns_;  // until when time is accounted for, and when all replies last had a token
    uint64_t host_ns_ = 0, expected_ns_ = 0;
    double credit_ns_ = 0;
    bool any_waits_ = false, prompt_waits_ = false;

    size_t asides_ = 0;
    bool is_serving_ = false;  // a token to each reply
    std::set<const Seat*> served_;
    std::map<const Seat*, int> head_starts_;  // batches
};

}  // namespace moe
