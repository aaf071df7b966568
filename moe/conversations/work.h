// What some batches of replies took and gave.
#pragma once

namespace moe {

// The slower of two ways is tried again as often as this share of the time pays for, so the more it loses by, the
// rarer that is. A change has its cost too, so a trial is never expected to lose less than the second.
inline constexpr double kTimeForTrials = 0.02, kLeastLossOfTrial = 0.1;

struct Work {
    double ns = 0, waited_ns = 0, tokens = 0;
    int batches = 0;
    int guessed = 0;

    Work& operator+=(const Work& more) {
        ns += more.ns;
        waited_ns += more.waited_ns;
        tokens += more.tokens;
        batches += more.batches;
        guessed += more.guessed;
        return *this;
    }
    // Makes it count for less against what is added next.
    void fade(double factor) { *this = {factor * ns, factor * waited_ns, factor * tokens}; }
};

}  // namespace moe
