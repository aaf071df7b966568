#include "conversations/schedule/drafting.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr double kLeastWaiting = 0.15;  // of a drafting batch's time, for the draft to be questioned
constexpr int kTokensInTrial = 12, kBatchesInTrial = 3;
constexpr double kFading = 0.9, kFadingWhileOut = 0.3;
// A rejected token also evicts experts, which later batches pay for. So it counts for at least this share of another
// token's reads, however lucky a trial was, and a trial costs more than it shows.
constexpr double kLeastWaste = 0.3, kTimeForTrials = 0.005;
constexpr double kMostCompute = 1.5;  // a trial may have met a hiccup, such as compiling a shader
constexpr double kNegligible = 0.05;  // share of a token's time, which keeps a ratio of two short waits near 1

double compute_ns(const Work& work) {
    return std::max(1.0, work.ns - work.waited_ns) / work.tokens;
}

double waiting_ns(const Work& work) {
    return work.waited_ns / work.tokens;
}

}  // namespace

void Drafting::note(const Work& batch) {
    trial_ += batch;
    if (trial_.batches < kBatchesInTrial || (trial_.tokens + trial_.rejected < kTokensInTrial && !restless_)) return;
    const Work trial = std::exchange(trial_, {});
    // Where there is no draft, or it finds nothing to guess, there is nothing to compare.
    if (trial.tokens <= 0 || (on_ && !trial.guessed) || !(restless_ || should_change(trial))) return;
    on_ = !on_;
    credit_ns_ = 0;
    (on_ ? with_ : without_).fade(kFadingWhileOut);
}

bool Drafting::should_change(const Work& trial) {
    const bool is_first_without = !on_ && without_.tokens == 0;
    Work& recent = on_ ? with_ : without_;
    recent.fade(kFading);
    recent += trial;
    credit_ns_ += kTimeForTrials * trial.ns;
    const bool is_unquestioned = on_ && with_.waited_ns < kLeastWaiting * with_.ns;
    if (without_.tokens == 0) return !is_unquestioned;
    if (on_ || is_first_without) measure_ratios();
    const double other_way = on_ ? 1 / cost() : cost();
    return other_way < 1 || (!is_unquestioned && credit_ns_ >= std::max(kLeastLossOfTrial, other_way - 1) * trial.ns);
}

void Drafting::measure_ratios() {
    const double negligible_ns = kNegligible * without_.ns / without_.tokens;
    const double least_ns = waiting_ns(without_) * (1 + kLeastWaste * with_.rejected / with_.tokens);
    compute_ratio_ = std::min(kMostCompute, compute_ns(with_) / compute_ns(without_));
    waiting_ratio_ = (std::max(waiting_ns(with_), least_ns) + negligible_ns) / (waiting_ns(without_) + negligible_ns);
}

double Drafting::cost() const {
    const double waiting = without_.waited_ns / without_.ns;
    return compute_ratio_ * (1 - waiting) + std::max(0.0, waiting_ratio_ * (waiting + kNegligible) - kNegligible);
}

}  // namespace moe
