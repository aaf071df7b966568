#include "conversations/contest.h"

#include <algorithm>
#include <cmath>

namespace moe {
namespace {

constexpr double kForTrials = 0.02;  // of the time
constexpr double kLeastLoss = 0.1;   // that a trial is expected to make, since a change has its cost too
constexpr double kFading = 0.75;
constexpr int kTrialsToJudge = 4;

}  // namespace

Work& Work::operator+=(const Work& more) {
    ns += more.ns;
    waited_ns += more.waited_ns;
    tokens += more.tokens;
    batches += more.batches;
    guessed += more.guessed;
    return *this;
}

void Contest::note(const Work& trial) {
    if (trial.tokens <= 0 || trial.ns <= 0) return;
    recent_ = {kFading * recent_.ns, kFading * recent_.waited_ns, kFading * recent_.tokens};
    recent_ += trial;
    if (alternates_) return change_over();
    if (usual_ && recent_.waited_ns < least_waiting_ * recent_.ns) {
        lead_ = before_ = std::nullopt;
        return;
    }
    credit_ns_ += kForTrials * trial.ns;

    // Misses come in bursts, so a way that has begun well is judged again after each of its next trials.
    std::optional<double> lead = lead_;
    if (before_) {
        const double seen = (usual_ ? -1 : 1) * std::log(recent_.ns / recent_.tokens / *before_);
        lead = (lead_.value_or(seen) + seen) / 2;
    }
    const bool loses = !lead || (*lead > 0) != usual_;
    const bool changes = loses || credit_ns_ >= std::max(kLeastLoss, std::expm1(std::abs(*lead))) * trial.ns;
    if (changes || ++trials_ >= kTrialsToJudge) lead_ = lead, before_.reset();
    if (changes) change_over();
}

void Contest::change_over() {
    const double ns_per_token = recent_.ns / recent_.tokens;
    forget_recent();
    before_ = ns_per_token;
    usual_ = !usual_;
    credit_ns_ = 0;
}

void Contest::forget_recent() {
    before_.reset();
    recent_ = {};
    trials_ = 0;
}

}  // namespace moe
