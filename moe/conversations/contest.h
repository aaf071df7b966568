// Which of two ways makes tokens faster, by what is measured as they run: the usual one, or one that reads less.
//
// Misses come in bursts, so one comparison says little. The ways alternate while the comparisons disagree. After that
// the loser is tried as often as a small share of the time pays for: the more it loses by, the rarer that is.
#pragma once

#include <optional>

#include "conversations/work.h"

namespace moe {

class Contest {
public:
    // Unless it has lost, the usual way is left alone while it waits for experts for less than that share of its time.
    Contest(double least_waiting, bool alternates) : least_waiting_(least_waiting), alternates_(alternates) {}

    bool is_usual() const { return usual_; }
    // A stretch of the way that is running. After it, the other may be.
    void note(const Work& trial);
    // The load has changed, so what was just measured compares with nothing that follows.
    void forget_recent();

private:
    // False while it is in doubt.
    bool compare();
    void change_over();

    const double least_waiting_;
    const bool alternates_;
    bool usual_ = true;
    double lead_ = 0;  // the log of how many times faster the usual way is
    int comparisons_ = 0;
    std::optional<double> before_;  // the other way's time for a token, just before this one's first trial
    Work recent_;
    double credit_ns_ = 0;
};

}  // namespace moe
