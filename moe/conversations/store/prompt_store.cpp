#include "conversations/store/prompt_store.h"

#include <utility>

namespace moe {
namespace {

using Phase = SeatRequest::Phase;

constexpr uint64_t kIdleNs = kSecond;  // an agent's next turn usually comes sooner, and would supersede the head
constexpr uint64_t kOverdueNs = 4 * kSecond, kAlarmNs = 20 * kMillisecond, kRestNs = 10 * kSecond;
constexpr uint64_t kClosingNs = 3 * kSecond, kWithinPromptNs = 30 * kSecond;
constexpr int kTokensAtRisk = 2048, kFewTokens = 4;

}  // namespace

PromptStore::PromptStore(Environment& environment, Seats& seats, StoreOptions options)
    : environment_(environment),
      seats_(seats),
      log_(options.log),
      progress_(std::make_shared<Progress>(environment)),
      writer_(std::make_shared<PromptWriter>(environment, options.root, options.bound, progress_, log_, options.model)),
      reader_(std::make_shared<PromptReader>(environment, writer_, progress_)),
      keeper_(environment, seats, std::move(options), *writer_) {
    alarm_ = environment.start_worker("moe-prompt-due", [this] {
        if (!wants_loop_) return Worker::kUntilWoken;
        seats_.wake();
        return kAlarmNs;
    });
}

PromptStore::~PromptStore() {
    alarm_.reset();
    writer_->hurry_to_close();
    const uint64_t until = environment_.now_ns() + kClosingNs;
    bool done = false;
    while (!done) {
        const uint64_t seen = progress_->count();
        done = true;
        for (Seat* seat : seats_.all()) done &= keeper_.settle(*seat, Keeper::Need::LastChance);
        done &= writer_->idle() && reader_->idle();
        const uint64_t left = minus(until, environment_.now_ns());
        if (left == 0) break;
        if (!done) progress_->wait_past(seen, std::min(left, kAlarmNs));
    }
    const auto unsaved = [&](const Seat* seat) { return keeper_.has_unsaved(*seat); };
    if (!done && (!writer_->idle() || std::any_of(seats_.all().begin(), seats_.all().end(), unsaved)))
        log_("the drive is too slow: the end of a conversation was not saved in time");
    if (!writer_->idle()) environment_.keep_forever(writer_);
    if (!reader_->idle()) environment_.keep_forever(reader_);
}

std::unique_ptr<Recall> PromptStore::recall(Seat& seat, std::function<void(int)> make_room) {
    return std::make_unique<Recall>(
        Recall::Parts{environment_, keeper_, *reader_, counters_, seats_.kind(), std::move(make_room), log_}, seat);
}

// A prompt's batch that fails, as at SIGTERM, takes the whole seat with it. A few tokens are let through even then.
bool PromptStore::may_risk(Seat& seat) {
    const std::shared_ptr<Lineage> lineage = seat.lineage();
    const SeatRequest request = *seat.request();
    if (!lineage || writer_->failing() || request.phase == Phase::Generating) return true;
    const bool at_risk =
        request.phase == Phase::Starting
            ? request.tokens - lineage->stored_tokens() >= kTokensAtRisk && seat.tokens() > lineage->stored_tokens() &&
                  request.tokens - seat.shared() > kFewTokens
            : request.phase == Phase::Prompt && environment_.now_ns() - lineage->saved_at > kWithinPromptNs;
    return !(at_risk || lineage->wait) || keeper_.settle(seat, Keeper::Need::Soon);
}

void PromptStore::notice_shift(Seat& seat, const SeatRequest& request, Use& use) {
    if (request.phase == Phase::Starting || !request.cached || !seat.tokens()) return;
    if (std::exchange(use.followed, seat.lineage() ? request.id : -1) == request.id && !seat.lineage())
        log_(format("the conversation in seat %d is not saved whole: its context was shifted", seat.number()));
}

void PromptStore::keep_up(bool awaited) {
    const bool was_idle = writer_->idle();
    keeper_.take_losses();
    const uint64_t now = environment_.now_ns();
    int unsaved = 0;
    bool busy = false, overdue = false;
    for (Seat* seat : seats_.all()) {
        Use& use = uses_[seat];
        const std::optional<SeatRequest> request = seat->request();
        if (request) notice_shift(*seat, *request, use);
        if (std::exchange(use.was_busy, bool(request)) || request) use.busy_at = now;
        busy |= bool(request);
        if (request && request->running) continue;

        const std::shared_ptr<Lineage> lineage = seat->lineage();
        if (lineage && lineage->wait && !std::exchange(lineage->wait->stands, false)) lineage->wait.reset();
        const uint64_t idle_ns = now - use.busy_at;
        const bool rests = lineage && writer_->failing() && now - lineage->saved_at < kRestNs;
        // A long prompt is saved beside its answer, or the next turn would have to wait for that.
        const bool is_much = lineage && seat->tokens() - lineage->wanted >= kTokensAtRisk;
        const bool answers = request && request->phase == Phase::Generating && seat->answers_steadily();
        if ((idle_ns > kIdleNs || (is_much && answers)) && !rests) keeper_.begin_save(*seat);
        keeper_.continue_save(*seat);
        overdue |= lineage && lineage->saving && lineage->wanted - lineage->stored_tokens() >= kTokensAtRisk / 2;
        const bool left = !rests && keeper_.has_unsaved(*seat);
        unsaved += left;
        overdue |= idle_ns > kOverdueNs && (left || (idle_ns < 2 * kOverdueNs && !writer_->idle()));
    }
    writer_->set_gentle(busy && !overdue && !awaited);
    // Until the writer is done, a file may yet turn out to be missing.
    const bool watching = !was_idle || !writer_->dated();
    unsaved_ = unsaved + busy + watching;
    const bool wants_loop = !busy && (unsaved || watching);
    if (!wants_loop_.exchange(wants_loop) && wants_loop) alarm_->wake();
}

}  // namespace moe
