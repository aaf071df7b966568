#include "tests/fake_server.h"

#include <utility>

namespace moe::test {
namespace {

using Phase = SeatRequest::Phase;

constexpr int kPromptEnding = 4, kStages = 24;

}  // namespace

FakeServer::FakeServer(Environment& environment, Options options)
    : environment_(environment), options_(options), used_at_(options.seats), signal_(environment.make_signal()) {
    world.kind = options.kind;
    world.key = options.key;
    world.drafted = options.drafted;
    world.release = [this](FakeSeat& seat) { release(seat); };
    world.free_cells = [this] {
        int free = options_.shared_cells;
        for (const FakeSeat& seat : seats_) free -= seat.cells();
        return options_.shared_cells ? free : INT_MAX;
    };
    for (int i = 0; i < options.seats; ++i) all_.push_back(&seats_.emplace_back(i, world));
    const Log log = [lines = lines_](const std::string& line) {
        const std::lock_guard lock(lines->mutex);
        lines->all.push_back(line);
    };
    std::optional<StoreOptions> store;
    if (options.store_bytes) store = {options.root, options.store_bytes, log, options.queue_bytes};
    Settings settings;
    settings.prompt_store_bytes = options.store_bytes;
    settings.schedule = options.schedule;
    settings.schedule_record = options.record;
    settings.schedule_replay = options.replay;
    conversations_.emplace(environment, *this, store, make_schedule(environment, *this, settings, log), log);
}

int FakeServer::count_lines(const char* piece) const {
    const std::lock_guard lock(lines_->mutex);
    return int(std::count_if(lines_->all.begin(), lines_->all.end(),
                             [&](const std::string& line) { return line.find(piece) != line.npos; }));
}

bool FakeServer::is_right(const Ask& ask) const {
    ToyState state;
    for (const uint64_t token : ask.prompt) state.append(token, options_.kind.has_head);
    for (const uint64_t token : ask.answer) {
        if (token != state.next_token()) return false;
        state.append(token, options_.kind.has_head);
    }
    return int(ask.answer.size()) == ask.generate;
}

std::shared_ptr<Ask> FakeServer::send(Ask ask) {
    const std::shared_ptr<Ask> sent = send_later(std::move(ask), 0);
    take_arrivals();
    return sent;
}

std::shared_ptr<Ask> FakeServer::send_later(Ask ask, uint64_t ns) {
    ask.times_ns = {environment_.now_ns() + ns};
    return coming_.emplace(environment_.now_ns() + ns, std::make_shared<Ask>(std::move(ask)))->second;
}

bool FakeServer::take_arrivals() {
    const size_t before = coming_.size();
    for (; !coming_.empty() && coming_.begin()->first <= environment_.now_ns(); coming_.erase(coming_.begin()))
        queue_.emplace_back(coming_.begin()->second)->id = ++last_id_;
    return coming_.size() < before;
}

void FakeServer::cancel(const Ask& ask) {
    for (auto each = coming_.begin(); each != coming_.end();)
        each = each->second.get() == &ask ? coming_.erase(each) : std::next(each);
    for (auto* waiting : {&queue_, &deferred_})
        waiting->remove_if([&](const auto& each) { return each->id == ask.id; });
    for (FakeSeat& seat : seats_) {
        if (seat.ask && seat.ask->id == ask.id) release(seat);
    }
    wake();
}

Ask FakeServer::ask(Ask ask) {
    const std::shared_ptr<Ask> sent = send(std::move(ask));
    for (const uint64_t until = environment_.now_ns() + 600 * kSecond; !sent->done; step())
        require(environment_.now_ns() < until, "a request is never answered");
    return *sent;
}

void FakeServer::idle(uint64_t ns) {
    for (const uint64_t until = environment_.now_ns() + ns; environment_.now_ns() < until;)
        step(until - environment_.now_ns());
}

void FakeServer::wake() {
    woken_ = true;
    signal_->notify();
}

bool FakeServer::purge_idle() {
    for (FakeSeat& seat : seats_) {
        if (seat.ask || !seat.tokens() || !options_.shared_cells) continue;
        timed([&] { conversations_->purging(seat); });
        seat.clear();
        ++purges;
        return true;
    }
    return false;
}

void FakeServer::offer_again(const Seat&) {
    if (!deferred_.empty()) queue_.splice(queue_.begin(), deferred_, deferred_.begin());
}

void FakeServer::release(FakeSeat& seat) {
    std::exchange(seat.ask, nullptr)->done = true;
    used_at_[seat.number()] = environment_.now_ns();
    offer_again(seat);
    wake();
}

template <class Hook>
void FakeServer::timed(Hook hook) {
    const uint64_t start = environment_.now_ns();
    hook();
    longest_hook_ns = std::max(longest_hook_ns, environment_.now_ns() - start);
}

// The seat with most of its prompt, or else the one that was used longest ago.
void FakeServer::offer(std::shared_ptr<Ask> ask) {
    if (!conversations_->is_due([&] { return ask->prompt; })) return deferred_.push_back(ask);
    FakeSeat* best = nullptr;
    const auto merit = [&](const FakeSeat& seat) {
        const int shared = common(seat.state.tokens, ask->prompt);
        return std::pair(2 * shared > seat.tokens() ? shared : 0, ~used_at_[seat.number()]);
    };
    for (FakeSeat& seat : seats_) best = !seat.ask && (!best || merit(seat) > merit(*best)) ? &seat : best;
    if (!best) return deferred_.push_back(ask);
    bool admitted = false;
    const int shared = ask->cached ? common(best->state.tokens, ask->prompt) : 0;
    timed([&] { admitted = conversations_->admit({best, shared, {}, [&] { return ask->prompt; }}); });
    if (!admitted) return deferred_.push_front(ask);
    best->ask = ask;
    best->prompt = ask->prompt;
    best->parting = 0;
    best->phase = Phase::Starting;
}

void FakeServer::start(FakeSeat& seat) {
    const Tokens& prompt = seat.ask->prompt;
    ToyState& state = seat.state;
    int kept = seat.ask->cached ? std::min<int>(seat.reusable(prompt), prompt.size() - 1) : 0;
    if (seat.ask->shifts) kept = std::min<int>(seat.tokens(), prompt.size() - 1);
    if (options_.kind.has_head && kept < seat.tokens()) state.head = kept ? seat.checkpoint_for(prompt)->head : 0;
    state.tokens.assign(prompt.begin(), prompt.begin() + kept);
    state.cells.resize(kept);
    Lineage::erase_if(state.checkpoints, [&](const auto& each) { return each->tokens > kept; });
    timed([&] { conversations_->reused(seat, seat.ask->reused = kept); });
    seat.phase = Phase::Prompt;
}

void FakeServer::add_prompt(FakeSeat& seat, Batch& batch) {
    const Ask& ask = *seat.ask;
    const Tokens& prompt = seat.prompt;
    const auto is_lasting = [&](int place) { return place == ask.user_at || place == seat.parting; };
    const auto is_break = [&](int place) {
        return options_.kind.has_head && place && (is_lasting(place) || place + kPromptEnding == int(prompt.size()));
    };
    int place = seat.tokens();
    if (is_break(place)) {
        const auto saved = seat.state.checkpoints.emplace_back(
            std::make_shared<ToyState::Saved>(ToyState::Saved{place, seat.state.head}));
        if (is_lasting(place)) conversations_->checkpoint_at_user(seat, {place, saved});
    }
    do batch.emplace_back(&seat, prompt[place++]);
    while (place < int(prompt.size()) && int(batch.size()) < options_.batch_tokens && !is_break(place));
}

void FakeServer::compute(uint64_t ns, bool hosts) {
    for (int stage = 1; stage <= (hosts ? kStages : 1); ++stage) {
        environment_.sleep_until(environment_.now_ns() + (hosts ? ns / kStages : ns));
        take_arrivals();
        while (hosts && conversations_->wants_aside(double(stage) / kStages, !queue_.empty())) {
            conversations_->step_aside([this] { return run_round(), true; });
            if (stage < kStages) break;
        }
    }
}

void FakeServer::decode(const Batch& batch, const Step& step) {
    for (size_t done = 0, most = batch.size(); done < batch.size();) {
        const size_t count = std::min(most, batch.size() - done);
        if (int(count) <= world.free_cells()) {
            for (const size_t end = done + count; done < end; ++done)
                batch[done].first->state.append(batch[done].second, options_.kind.has_head);
            compute((count + 50) * options_.token_ns, step.hosts && done == batch.size());
            most = batch.size();
            continue;
        }
        ++retries;
        if (purge_idle() || (most /= 2) > 0) continue;
        for (FakeSeat& seat : seats_) {
            if (seat.ask) seat.fail("Context size has been exceeded."), seat.clear();
        }
        return;
    }
}

void FakeServer::answer(FakeSeat& seat, bool drafts) {
    Ask& ask = *seat.ask;
    const int guessed = drafts && seat.phase == Phase::Generating ? options_.drafted : 0;
    ask.guessed += guessed ? guessed + options_.rejected : 0;
    seat.phase = Phase::Generating;
    seat.prompt = ask.prompt;
    for (int left = guessed;; --left) {
        ask.answer.push_back(seat.state.next_token());
        ask.times_ns.push_back(environment_.now_ns());
        if (int(ask.answer.size()) == ask.generate) return release(seat);
        if (!left || !world.free_cells()) return;
        seat.state.append(ask.answer.back(), options_.kind.has_head);
    }
}

void FakeServer::step(uint64_t idle_ns) {
    const auto busy = [](const FakeSeat& seat) { return bool(seat.ask); };
    take_arrivals();
    if (queue_.empty() && std::none_of(seats_.begin(), seats_.end(), busy) &&
        !signal_->wait([this] { return woken_.load(); }, idle_ns, 0))
        return;
    woken_ = false;
    run_round();
}

void FakeServer::run_round() {
    for (; !queue_.empty(); queue_.pop_front()) offer(queue_.front());
    timed([&] { conversations_->before_batch(); });
    const Step step = conversations_->step();

    Batch batch;
    const auto may_join = [&](const FakeSeat& seat) {
        return seat.ask && !seat.paused && (batch.empty() || seat.batches_with(*batch[0].first));
    };
    for (FakeSeat& seat : seats_) {
        if (may_join(seat) && seat.phase == Phase::Generating) batch.emplace_back(&seat, seat.ask->answer.back());
    }
    const uint64_t waited_ns = batch.empty() ? 0 : reads_ns(step);
    waited_ns_ += waited_ns;
    for (FakeSeat& seat : seats_) {
        if (!may_join(seat) || seat.phase == Phase::Generating || int(batch.size()) >= options_.batch_tokens) continue;
        if (seat.phase == Phase::Starting) start(seat);
        add_prompt(seat, batch);
    }
    for (const auto& [seat, token] : batch) batches = mix(batches, seat->number() + token);
    if (!batch.empty()) batches = mix(batches, step.drafts);
    if (batch.empty() || waited_ns) compute(waited_ns + options_.token_ns, false);
    decode(batch, step);
    for (FakeSeat& seat : seats_) {
        if (!seat.ask || seat.paused || seat.phase == Phase::Starting) continue;
        if (seat.tokens() == int(seat.ask->prompt.size() + seat.ask->answer.size())) answer(seat, step.drafts);
    }
}

}  // namespace moe::test
