#include "conversations/schedule/rota.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace moe {
namespace {

constexpr double kLeastWaiting = 0.5;  // of a shared batch's time, for solos to be thought of
constexpr double kTimeForTrials = 0.02;
// One conversation can read twenty times as much as another, so a single solo says little. Until there are enough,
// the others are taken to have been usual ones.
constexpr size_t kSolosToJudge = 8;
constexpr double kUsualWaiting = 0.65, kBestWaiting = 0.5, kWorstWaiting = 2;
// A solo ends with the first batch of all after kLeastSoloNs.
constexpr double kLongestSilenceNs = 4600 * kMillisecond, kLeastSoloNs = 10 * kSecond, kTrialNs = 500 * kMillisecond;
constexpr int kFewestBatches = 4, kBatchesToSettle = 4, kHeadStart = 32;

}  // namespace

Rota::Rota(bool restless) : restless_(restless), waitings_(kSolosToJudge, kUsualWaiting) {}

std::vector<Seat*> Rota::pick(const std::vector<Speaker>& replies, uint64_t now_ns) {
    line_up(replies);
    if (line_.size() > 1 && !in_solos_ && trial_.batches >= kFewestBatches && trial_.ns >= kTrialNs) judge_sharing();
    std::vector<Seat*> picked;
    if (line_.size() > 1 && restless_) {
        if (++picks_ % 3) picked = {line_[picks_ % line_.size()].seat};
    } else if (line_.size() > 1 && in_solos_) {
        picked = pick_in_solos(replies, now_ns);
    }
    if (picked.empty()) {
        for (const Speaker& reply : replies) picked.push_back(reply.seat);
    }
    picked_ = picked.size();
    return picked;
}

void Rota::line_up(const std::vector<Speaker>& replies) {
    const auto is_gone = [&](const Place& place) {
        return std::none_of(replies.begin(), replies.end(), [&](const Speaker& reply) {
            return reply.seat == place.seat && reply.seat->request()->id == place.request;
        });
    };
    if (in_solos_ && !line_.empty() && is_gone(line_[0])) end_solo();
    const size_t before = line_.size();
    line_.erase(std::remove_if(line_.begin(), line_.end(), is_gone), line_.end());
    const int head_start = line_.empty() ? 0 : kHeadStart;  // so that a short answer need not wait for a solo
    for (const Speaker& reply : replies) {
        if (std::none_of(line_.begin(), line_.end(), [&](const Place& place) { return place.seat == reply.seat; }))
            line_.push_back({reply.seat, reply.seat->request()->id, head_start});
    }
    if (!in_solos_ && line_.size() != before) trial_ = {}, unsettled_ = kBatchesToSettle;
}

// Empty if all are to share the batch.
std::vector<Seat*> Rota::pick_in_solos(const std::vector<Speaker>& replies, uint64_t now_ns) {
    uint64_t heard_ns = now_ns;
    for (const Speaker& reply : replies) heard_ns = std::min(heard_ns, reply.heard_ns);
    // Until the end of one more batch of this solo's and then one of all, either of which may be slower than the last.
    const bool all_are_due = double(now_ns - heard_ns) + 3 * last_alone_ns_ + 2 * last_of_all_ns_ >= kLongestSilenceNs;
    const bool is_hopeless = trial_.batches >= kFewestBatches && cost_of_solos(kBestWaiting) >= 1;
    if (is_hopeless || (all_are_due && trial_.ns >= kLeastSoloNs)) end_solo();
    if (is_hopeless || all_are_due) return {};
    std::vector<Seat*> picked;
    for (Place& place : line_) {
        if (picked.empty() || place.head_start > 0) picked.push_back(place.seat);
        place.head_start = std::max(0, place.head_start - 1);
    }
    return picked;
}

void Rota::judge_sharing() {
    shared_.fade(0.5);
    shared_ += std::exchange(trial_, {});
    if (shared_.waited_ns < kLeastWaiting * shared_.ns || cost_of_solos(kBestWaiting) >= 1) return;
    const double cost = cost_of_solos(waiting_in_solos());
    in_solos_ = cost < 1 || spend_credit(cost - 1, kLeastSoloNs + kLongestSilenceNs / 2);
    for (Place& place : line_) place.head_start = 0;
}

void Rota::end_solo() {
    const Work solo = std::exchange(trial_, {});
    if (solo.ns >= kTrialNs) {
        waitings_.pop_front();
        waitings_.push_back(
            std::min(kWorstWaiting, (solo.waited_ns / solo.tokens) / (shared_.waited_ns / shared_.tokens)));
    }
    std::rotate(line_.begin(), line_.begin() + 1, line_.end());
    const double cost = cost_of_solos(waiting_in_solos());
    in_solos_ = cost < 1 && cost_of_solos(kBestWaiting) < 1 &&
                !spend_credit(1 / cost - 1, (kBatchesToSettle + kFewestBatches) * last_of_all_ns_ + kTrialNs);
    unsettled_ = kBatchesToSettle;
}

double Rota::cost_of_solos(double waiting) const {
    const double compute_ns = alone_.tokens > 0 ? (alone_.ns - alone_.waited_ns) / alone_.tokens : 0;
    return (compute_ns * shared_.tokens + waiting * shared_.waited_ns) / shared_.ns;
}

double Rota::waiting_in_solos() const {
    return std::accumulate(waitings_.begin(), waitings_.end(), 0.0) / double(waitings_.size());
}

bool Rota::spend_credit(double loss, double trial_ns) {
    if (credit_ns_ < std::max(kLeastLossOfTrial, loss) * trial_ns) return false;
    credit_ns_ = 0;
    return true;
}

void Rota::note(const Work& batch) {
    if (picked_ == 1) {
        last_alone_ns_ = batch.ns;
        alone_.fade(0.95);
        alone_ += batch;
    }
    if (line_.size() < 2) return;
    if (picked_ == line_.size()) last_of_all_ns_ = batch.ns;
    credit_ns_ += kTimeForTrials * batch.ns;
    if (in_solos_ || unsettled_ == 0) trial_ += batch;
    unsettled_ = std::max(0, unsettled_ - 1);
}

}  // namespace moe
