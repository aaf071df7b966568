// Which of two ways makes tokens faster, by what is measured as they run: the usual one, or one that reads less.
#pragma once

#include <optional>

#include "conversations/work.h"

namespace moe {

class Contest {
public:
    // The usual way is left alone while it waits for experts for less than that share of its time.
    Contest(double least_waiting, bool alternates) : least_waiting_(least_waiting), alternates_(alternates) {}

    bool is_usual() const { return usual_; }
    // A stretch of the way that is running. After it, the other may be.
    void note(const Work& trial);
    // The load has changed, so what was just measured compares with nothing that follows.
    void forget_recent();

private:
    void change_over();

    const double least_waiting_;
    const bool alternates_;
    bool usual_ = true;
    std::optional<double> lead_;    // the log of how many times faster the usual way is
    std::optional<double> before_;  // the other way's time for a token, just before this one's first trials
    Work recent_;
    int trials_ = 0;
    double credit_ns_ = 0;
};

}  // namespace moe
