#include "conversations/contest.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace moe {
namespace {

constexpr double kTimeForTrials = 0.01, kFading = 0.75;
constexpr double kLargestLead = 1.5;  // a trial may have met a hiccup, such as compiling a shader
constexpr int kFewestComparisons = 2, kRememberedComparisons = 4;

}  // namespace

void Contest::note(const Work& trial) {
    if (trial.tokens <= 0 || trial.ns <= 0) return;
    recent_.fade(kFading);
    recent_ += trial;
    if (alternates_) return change_over();
    if (usual_ && lead_ >= 0 && !before_ && recent_.waited_ns < least_waiting_ * recent_.ns) return;
    credit_ns_ += kTimeForTrials * trial.ns;
    const bool wins = compare() && (lead_ > 0) == usual_;
    if (!wins || credit_ns_ >= std::max(kLeastLossOfTrial, std::expm1(std::abs(lead_))) * trial.ns) change_over();
}

bool Contest::compare() {
    if (!before_) return comparisons_ >= kFewestComparisons;
    const double slower = std::log(recent_.ns / recent_.tokens / *std::exchange(before_, std::nullopt));
    const double seen = std::clamp(usual_ ? -slower : slower, -kLargestLead, kLargestLead);
    comparisons_ = std::min(comparisons_ + 1, kRememberedComparisons);
    lead_ += (seen - lead_) / comparisons_;
    return comparisons_ >= kFewestComparisons && (seen > 0) == (lead_ > 0);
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
}

}  // namespace moe
