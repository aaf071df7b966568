#include "conversations/rota.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

// Below this, even half the reads would not make up for the compute that a batch shares.
constexpr double kLeastWaiting = 0.5;
// Each turn begins with another conversation's experts in the slots, so turns are as long as the silence may be.
constexpr uint64_t kLongestSilenceNs = 4600 * kMillisecond, kLongestTurnNs = 2500 * kMillisecond;
constexpr uint64_t kTrialNs = 500 * kMillisecond;
constexpr int kFewestShared = 4, kBatchesToSettle = 4;

const Speaker& longest_silent(const std::vector<Speaker>& replies) {
    return *std::min_element(replies.begin(), replies.end(), [](auto& a, auto& b) { return a.heard_ns < b.heard_ns; });
}

}  // namespace

Rota::Rota(bool restless) : restless_(restless), contest_(kLeastWaiting, restless) {}

std::vector<Seat*> Rota::pick(const std::vector<Speaker>& replies, uint64_t now_ns) {
    if (std::exchange(crowd_, replies.size()) != crowd_) {
        contest_.forget_recent();
        trial_ = {};
        unsettled_ = kBatchesToSettle;
    }
    if (crowd_ > 1 && contest_.is_usual() && trial_.batches >= kFewestShared) end_trial();
    if (crowd_ > 1 && !contest_.is_usual() && is_turn_over(replies, now_ns)) {
        end_trial();
        holder_ = longest_silent(replies).seat;
        turn_began_ns_ = now_ns;
    }
    if (crowd_ > 1 && !contest_.is_usual()) return {holder_};
    holder_ = nullptr;
    std::vector<Seat*> all;
    for (const Speaker& reply : replies) all.push_back(reply.seat);
    return all;
}

bool Rota::is_turn_over(const std::vector<Speaker>& replies, uint64_t now_ns) const {
    const bool holds = std::any_of(replies.begin(), replies.end(), [&](auto& reply) { return reply.seat == holder_; });
    const uint64_t length_ns = std::min(kLongestTurnNs, kLongestSilenceNs / (crowd_ - 1));
    // This turn's next batch, and then the other's first, which is slower.
    const uint64_t silence_ns = now_ns - longest_silent(replies).heard_ns + 3 * last_batch_ns_;
    return restless_ || !holds || now_ns - turn_began_ns_ >= length_ns || silence_ns >= kLongestSilenceNs;
}

void Rota::end_trial() {
    if (trial_.ns < kTrialNs && !restless_) return;
    const bool was_usual = contest_.is_usual();
    contest_.note(std::exchange(trial_, {}));
    if (!was_usual) unsettled_ = kBatchesToSettle;
}

void Rota::note(const Work& batch) {
    last_batch_ns_ = uint64_t(batch.ns);
    if (crowd_ > 1 && (!contest_.is_usual() || unsettled_ == 0)) trial_ += batch;
    unsettled_ = std::max(0, unsettled_ - 1);
}

}  // namespace moe
