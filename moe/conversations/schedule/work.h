// What some batches of replies took and gave.
#pragma once

namespace moe {

// What a trial of the slower of two ways is expected to lose at least, as a share of its time: a change costs too.
inline constexpr double kLeastLossOfTrial = 0.1;

struct Work {
    double ns = 0, waited_ns = 0, tokens = 0;
    double rejected = 0;  // of those that a draft has guessed
    int batches = 0;
    int guessed = 0;

    Work& operator+=(const Work& more) {
        ns += more.ns;
        waited_ns += more.waited_ns;
        tokens += more.tokens;
        rejected += more.rejected;
        batches += more.batches;
        guessed += more.guessed;
        return *this;
    }
    // Makes it count for less against what is added next.
    void fade(double factor) { *this = {factor * ns, factor * waited_ns, factor * tokens, factor * rejected}; }
};

}  // namespace moe
