#include "conversations/conversations.h"

#include <utility>

namespace moe {
namespace {

using Phase = SeatRequest::Phase;
using Need = Keeper::Need;

constexpr int kPromptEnding = 8;
constexpr int kBeforeParting = 32;  // tokens, since the next date may differ in its month too
constexpr uint64_t kMomentNs = 100 * kMillisecond, kLongestShareNs = 2 * kSecond;

}  // namespace

Conversations::Conversations(Environment& environment, Seats& seats, std::optional<StoreOptions> store,
                             std::unique_ptr<Schedule> schedule, Log log)
    : environment_(environment),
      seats_(seats),
      cell_queue_(seats, std::move(log)),
      store_(store ? std::make_unique<PromptStore>(environment, seats, std::move(*store)) : nullptr),
      schedule_(std::move(schedule)) {}

bool Conversations::admit(const Arrival& arrival) {
    starts_.erase(arrival.seat);
    for (Seat* other : arrival.others) starts_.erase(other);
    Lineage::erase_if(turned_away_, [&](const Arrival& earlier) { return earlier.seat == arrival.seat; });
    if (store_ && !make_way(arrival)) return turned_away_.push_back(arrival), false;
    cell_queue_.seated(*arrival.seat, arrival.others);
    schedule_->seated(*arrival.seat, arrival.prompt);
    return true;
}

bool Conversations::make_way(const Arrival& arrival) {
    const auto settle = [&](Seat* seat) { return seat->request() || store_->keeper().settle(*seat, Need::LastChance); };
    // A conversation's next turn drops no more than the end of the last prompt, and the answer to it.
    const bool goes_on =
        arrival.shared && arrival.shared + kPromptEnding >= std::min(last_asked_[arrival.seat], arrival.seat->tokens());
    bool settled = goes_on || settle(arrival.seat);
    for (Seat* other : arrival.others) settled &= settle(other);
    return settled;
}

void Conversations::purging(Seat& seat) {
    if (store_) store_->keeper().abandon(seat, "its cells were needed at once");
}

void Conversations::before_batch() {
    if (!schedule_->begin_round()) return take({});
    wait_for_round();
    take(schedule_->next(last_.going, last_.awaits_drive));
    count(step_);
    if (!turned_away_.empty()) seats_.wake();
    last_ended_ns_ = environment_.now_ns();
}

// The drive gets about as long as the last batch took, for as long as it gets on.
void Conversations::wait_for_round() {
    const uint64_t start = environment_.now_ns();
    const bool shares = last_.awaits_drive && !last_.going.empty();
    const uint64_t batch_ns = last_.going.empty() ? 0 : std::min(start - last_ended_ns_, kLongestShareNs);
    const uint64_t until = start + (shares ? batch_ns : std::max(batch_ns, kMomentNs));
    for (;;) {
        const uint64_t seen = store_ ? store_->progress().count() : 0;
        last_ = decide();
        const uint64_t left = minus(until, environment_.now_ns());
        if (!last_.awaits_drive || left == 0 || !store_->progress().wait_past(seen, std::min(left, kMomentNs))) break;
    }
}

void Conversations::take(Step step) {
    step_ = std::move(step);
    for (Seat* seat : seats_.all()) {
        if (seat->request()) seat->pause(!std::count(step_.seats.begin(), step_.seats.end(), seat));
    }
}

void Conversations::count(const Step& step) {
    if (step.seats.empty()) return;
    counters_.undrafted_batches += !step.drafts;
    const auto answers = [](const Seat* seat) { return seat->request()->phase == Phase::Generating; };
    counters_.solo_batches += !is_aside_ && step.seats.size() < last_.going.size() &&
                              std::all_of(last_.going.begin(), last_.going.end(), answers);
}

void Conversations::step_aside(const std::function<bool()>& round) {
    ++counters_.asides;
    for (Seat* host : step_.seats) host->set_running(true);
    const auto come_back = [hosts = step_](Conversations* self) {
        for (Seat* host : hosts.seats) host->set_running(false);
        self->is_aside_ = false;
        self->take(hosts);
        self->schedule_->end_aside();
    };
    const std::unique_ptr<Conversations, decltype(come_back)> aside(this, come_back);
    is_aside_ = true;
    last_ = {};
    schedule_->begin_aside();
    while (round() && schedule_->stays_aside()) {
    }
}

bool Conversations::stood_by(const Seat& seat) const {
    const SeatRequest request = *seat.request();
    return !request.running &&
           (request.phase == Phase::Following || !std::count(step_.seats.begin(), step_.seats.end(), &seat));
}

const char* Conversations::describe(const Seat& seat) const {
    const SeatRequest request = *seat.request();
    const auto start = starts_.find(&seat);
    if (cell_queue_.is_parked(seat)) return "parked";
    if (start != starts_.end() && start->second.recall) return "restoring";
    if (request.phase == Phase::Generating) return seat.tokens() > request.tokens ? "answering" : "prompt";
    return request.phase == Phase::Prompt ? "prompt" : "waiting";
}

Conversations::Round Conversations::decide() {
    for (auto start = starts_.begin(); start != starts_.end();) {
        const std::optional<SeatRequest> request = start->first->request();
        const bool stands = request && request->id == start->second.request && request->phase == Phase::Starting;
        start = stands ? std::next(start) : starts_.erase(start);
    }
    Round round;
    // Last first, because each goes to the front of the server's queue.
    for (size_t i = turned_away_.size(); i-- > 0;) {
        if (!make_way(turned_away_[i])) continue;
        seats_.offer_again(*turned_away_[i].seat);
        turned_away_.erase(turned_away_.begin() + i);
    }
    round.awaits_drive = !turned_away_.empty();

    const auto may_purge = [&](Seat& seat) {
        const bool settled = !store_ || store_->keeper().settle(seat, Need::LastChance);
        round.awaits_drive |= !settled;
        return settled;
    };
    for (Seat* seat : cell_queue_.take(may_purge, [this](Seat& parked) { starts_.erase(&parked); })) {
        if (seat->request()->running) continue;
        const bool starts_over = seat->request()->phase == Phase::Prompt && !seat->tokens() && !seat->lineage();
        if (starts_over) reused(*seat, 0);
        const bool ready =
            (seat->request()->phase != Phase::Starting || prepare(*seat)) && (!store_ || store_->may_risk(*seat));
        if (ready) round.going.push_back(seat);
        round.awaits_drive |= !ready;
    }
    if (store_) store_->keep_up(round.awaits_drive);
    return round;
}

// From whichever has the most of its prompt: the seat itself, another one or the store.
bool Conversations::prepare(Seat& seat) {
    const SeatRequest request = *seat.request();
    Start& start = starts_.try_emplace(&seat, Start{request.id}).first->second;
    last_asked_[&seat] = request.tokens;
    for (const Seat* other : seats_.all()) start.seen = std::max(start.seen, other->shared_with(seat));
    if (request.cached && !start.recall && !borrow(seat)) return false;
    if (request.cached && store_ && !start.recalled) {
        // A few first tokens from an unknown source would keep all of a new conversation out of the store.
        const bool unknown = !seat.lineage() || seat.lineage()->sound < seat.shared();
        if (!start.recall && unknown && request.tokens >= Keeper::kBlockTokens &&
            seat.shared() < std::min(Keeper::kBlockTokens, seat.tokens() / 2))
            seat.clear();
        if (!start.recall && seat.reusable_by(seat) + 1 < request.tokens)
            start.recall = store_->recall(seat, [this](int cells) { cell_queue_.make_room(cells); });
        if (start.recall && !start.recall->advance()) return false;
        if (start.recall) start.seen = std::max(start.seen, start.recall->most_shared());
        start.recall.reset();
        start.recalled = true;
    }
    start.shared = seat.shared();
    return true;
}

bool Conversations::borrow(Seat& seat) {
    if (!seat.request()->may_borrow) return true;
    Seat* lender = nullptr;
    int least = seat.reusable_by(seat) + CellQueue::kFewestShared;
    for (Seat* other : seats_.all()) {
        const int reusable = other == &seat ? 0 : other->reusable_by(seat);
        if (reusable >= least) std::tie(lender, least) = std::pair(other, reusable + 1);
    }
    if (!lender) return true;
    if (store_ && !store_->keeper().settle(*lender, Need::Soon)) return false;  // or both would write it
    lender->copy_to(seat);
    if (seat.lineage()) seat.set_lineage(std::make_shared<Lineage>(*seat.lineage()));
    return true;
}

void Conversations::reused(Seat& seat, int tokens) {
    const auto start = starts_.extract(&seat);
    if (store_) store_->keeper().follow(seat, tokens, start ? start.mapped().shared : 0);
    // What it shares with an earlier prompt lacks a checkpoint, and the next one is likely to part there too.
    const SeatRequest request = *seat.request();
    const int seen = start ? start.mapped().seen : 0, parting = seen - kBeforeParting;
    if (request.cached && seen < request.tokens && parting >= tokens + CellQueue::kFewestShared &&
        schedule_->marks_partings())
        seat.mark_parting(parting);
}

void Conversations::checkpoint_at_user(Seat& seat, Checkpoint checkpoint) {
    if (store_) store_->keeper().add_lasting(seat, std::move(checkpoint));
}

}  // namespace moe
