// Whether a draft runs. It saves compute, and reads the experts of tokens that are then rejected.
//
// What it does to each is measured as a ratio, so while it is off the verdict still follows the share of the time
// that batches wait. The loser is tried as often as a small share of the time pays for.
#pragma once

#include "conversations/schedule/work.h"

namespace moe {

class Drafting {
public:
    // A restless one changes its ways as often as it can.
    explicit Drafting(bool restless) : restless_(restless) {}

    bool is_on() const { return on_; }
    void note(const Work& batch);

private:
    bool should_change(const Work& trial);
    void measure_ratios();
    // A token's time with the draft over its time without.
    double cost() const;

    const bool restless_;
    bool on_ = true;
    Work trial_, with_, without_;  // the last two fade
    double compute_ratio_ = 1, waiting_ratio_ = 1, credit_ns_ = 0;
};

}  // namespace moe
