#include "conversations/schedule/guests.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr double kShare = 0.12;  // of the host's time. They also cost it the experts that they evict
constexpr uint64_t kPeriodNs = 600 * kMillisecond, kPatienceNs = 1200 * kMillisecond, kRestNs = 50 * kMillisecond;
constexpr uint64_t kMostDebtNs = 4 * kSecond;
// A long prompt's time divided by these is the patience and the debt, if those are more.
constexpr int kSilences = 8, kDebts = 5;
constexpr int kHeadStart = 64;

}  // namespace

Guests::Guests(const Waiting& waiting, uint64_t now_ns, bool restless)
    : restless_(restless), counted_ns_(now_ns), served_ns_(now_ns) {
    for (const Speaker& reply : waiting.replies) served_ns_ = std::min(served_ns_, reply.heard_ns);
    note(waiting);
}

void Guests::note(const Waiting& waiting) {
    any_waits_ = waiting.any();
    prompt_waits_ = !waiting.short_prompts.empty();
}

uint64_t Guests::patience_ns() const {
    return std::max(kPatienceNs, expected_ns_ / kSilences);
}

bool Guests::may_borrow() const {
    return credit_ns_ > -double(std::max(kMostDebtNs, expected_ns_ / kDebts));
}

bool Guests::want_aside(double share, bool news, uint64_t now_ns) {
    const uint64_t elapsed_ns = now_ns - std::exchange(counted_ns_, now_ns), silence_ns = now_ns - served_ns_;
    host_ns_ += elapsed_ns;
    if (share > 0) expected_ns_ = uint64_t(host_ns_ / share);
    credit_ns_ = std::min(credit_ns_ + kShare * elapsed_ns, kShare * std::max(patience_ns(), elapsed_ns));
    if (share >= 1) return false;
    if (restless_) return news || any_waits_;
    if ((news && silence_ns >= kRestNs) || (prompt_waits_ && may_borrow())) return true;
    return any_waits_ && silence_ns >= (credit_ns_ > 0 ? kPeriodNs : patience_ns());
}

void Guests::begin_aside() {
    ++asides_;
    begin_serving();
}

void Guests::begin_serving() {
    is_serving_ = true;
    served_.clear();
}

Seat* Guests::next(const Waiting& waiting, uint64_t now_ns) {
    credit_ns_ -= double(now_ns - std::exchange(counted_ns_, now_ns));
    note(waiting);
    return pick(waiting, now_ns);
}

Seat* Guests::pick(const Waiting& waiting, uint64_t now_ns) {
    // A newcomer has kept the others waiting.
    if (!is_serving_ && !head_starts_.empty() && now_ns - served_ns_ >= kPeriodNs) begin_serving();
    for (const Speaker& reply : waiting.replies) {
        if (is_serving_ && served_.insert(reply.seat).second) return reply.seat;
    }
    if (std::exchange(is_serving_, false)) served_ns_ = now_ns;
    return pick_further(waiting);
}

Seat* Guests::pick_further(const Waiting& waiting) {
    if (may_borrow() && !waiting.short_prompts.empty()) {
        head_starts_[waiting.short_prompts[0]] = restless_ ? 1 : kHeadStart;
        return waiting.short_prompts[0];
    }
    for (const Speaker& reply : waiting.replies) {
        const auto left = head_starts_.find(reply.seat);
        if (left != head_starts_.end() && may_borrow() && left->second-- > 0) return reply.seat;
    }
    head_starts_.clear();
    const bool goes_on = credit_ns_ > 0 && !waiting.replies.empty() && !restless_;
    return goes_on ? waiting.replies[asides_ % waiting.replies.size()].seat : nullptr;
}

}  // namespace moe
