#include "conversations/contest.h"

#include <algorithm>
#include <cmath>

namespace moe {
namespace {

constexpr double kFading = 0.75;
constexpr int kTrialsToJudge = 4;

}  // namespace

void Contest::note(const Work& trial) {
    if (trial.tokens <= 0 || trial.ns <= 0) return;
    recent_.fade(kFading);
    recent_ += trial;
    if (alternates_) return change_over();
    if (usual_ && recent_.waited_ns < least_waiting_ * recent_.ns) {
        lead_ = before_ = std::nullopt;
        return;
    }
    credit_ns_ += kTimeForTrials * trial.ns;

    // Misses come in bursts, so a way that has begun well is judged again after each of its next trials.
    std::optional<double> lead = lead_;
    if (before_) {
        const double seen = (usual_ ? -1 : 1) * std::log(recent_.ns / recent_.tokens / *before_);
        lead = (lead_.value_or(seen) + seen) / 2;
    }
    const bool loses = !lead || (*lead > 0) != usual_;
    const bool changes = loses || credit_ns_ >= std::max(kLeastLossOfTrial, std::expm1(std::abs(*lead))) * trial.ns;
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
