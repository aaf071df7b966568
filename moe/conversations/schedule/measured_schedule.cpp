// The schedule that a server makes as it runs.
#include <algorithm>
#include <utility>

#include "conversations/schedule/drafting.h"
#include "conversations/schedule/fairness.h"
#include "conversations/schedule/guests.h"
#include "conversations/schedule/schedule.h"

namespace moe {
namespace {

using Phase = SeatRequest::Phase;

class MeasuredSchedule final : public Schedule {
public:
    MeasuredSchedule(Environment& environment, Seats& seats, ScheduleMode mode, Log log)
        : environment_(environment),
          seats_(seats),
          mode_(mode),
          log_(std::move(log)),
          rota_(is_restless()),
          drafting_alone_(is_restless()),
          drafting_together_(is_restless()) {}

    bool begin_round() override {
        for (Seat* seat : last_.seats) heard_ns_[seat] = environment_.now_ns();
        if (const std::optional<Work> batch = std::exchange(timed_, {}).work(seats_, environment_.now_ns())) {
            rota_.note(*batch);
            drafting_for(last_.seats.size()).note(*batch);
        }
        return true;
    }

    Step next(const std::vector<Seat*>& ready, bool more_soon) override {
        last_ = host_ ? next_guest(sort(ready, more_soon)) : choose(fairness_.pick(ready), more_soon);
        last_.joins = !host_ && seats_.passes_once();
        return last_;
    }

    bool wants_aside(double share, bool news) override {
        return guests_->want_aside(share, news, environment_.now_ns());
    }
    void begin_aside() override {
        host_ = std::exchange(last_, {});
        guests_->begin_aside();
    }
    bool stays_aside() override { return !last_.seats.empty(); }
    void end_aside() override { last_ = *std::exchange(host_, std::nullopt); }

private:
    struct Sorted : Guests::Waiting {
        std::vector<Seat*> long_prompts;
        bool all_plain = true;
    };

    // A batch of replies alone, from when it was chosen.
    struct Timed {
        struct Before {
            const Seat* seat;
            SeatRequest request;
            int tokens;
        };
        std::vector<Before> seats;
        uint64_t began_ns = 0, waited_ns = 0;

        // Nothing if a reply has ended, since the server may then have idled.
        std::optional<Work> work(const Seats& server, uint64_t now_ns) const {
            if (seats.empty()) return {};
            Work work{double(now_ns - began_ns), double(minus(server.waited_ns(), waited_ns)), 0, 0, 1};
            for (const auto& [seat, before, tokens] : seats) {
                const std::optional<SeatRequest> request = seat->request();
                if (!request || request->id != before.id || seat->tokens() < tokens) return {};
                const int made = seat->tokens() - tokens, guessed = request->guessed - before.guessed;
                work.tokens += made;
                work.guessed += guessed;
                work.rejected += std::max(0, guessed + 1 - made);
            }
            return work;
        }
    };

    bool is_restless() const { return mode_ == ScheduleMode::Always; }

    bool is_short(const Seat& seat, const SeatRequest& request) const {
        const int done = request.phase == Phase::Prompt ? seat.tokens() : request.cached ? seat.reusable_by(seat) : 0;
        return request.too_long || (request.tokens - done <= seats_.most_guest_tokens() && request.last_image < done);
    }

    Sorted sort(const std::vector<Seat*>& ready, bool more_soon) {
        Sorted sorted;
        sorted.more_soon = more_soon;
        for (Seat* seat : ready) {
            const SeatRequest request = *seat->request();
            if (!request.plain) {
                sorted.all_plain = false;
            } else if (request.phase == Phase::Generating) {
                sorted.replies.push_back({seat, heard_ns_[seat]});
            } else {
                (is_short(*seat, request) ? sorted.short_prompts : sorted.long_prompts).push_back(seat);
            }
        }
        return sorted;
    }

    Step choose(const std::vector<Seat*>& ready, bool more_soon) {
        if (mode_ == ScheduleMode::Batch) return {ready};
        const Sorted sorted = sort(ready, more_soon);
        if (!sorted.all_plain) {
            if (ready.size() > 1)
                log_once(
                    "all requests share each batch while one has several prompts or choices, an adapter or "
                    "sampler of its own in the context, a shift, or is no completion");
            return {ready};
        }
        if (sorted.long_prompts.empty()) return sorted.short_prompts.empty() ? answer(sorted.replies) : beside(sorted);
        const bool others_wait = ready.size() > sorted.long_prompts.size();
        if (!seats_.can_step_aside()) {
            if (others_wait) log_once("requests wait for a prompt's whole batch: this context cannot step aside");
            return {ready};
        }
        // A host's batch may be too short to step aside in.
        if (last_.hosts && others_wait) return beside(sorted);
        guests_.emplace(sorted, environment_.now_ns(), is_restless());
        Step step{sorted.long_prompts};
        step.hosts = true;
        step.has_guests = sorted.any();
        return step;
    }

    // A prompt evicts their experts anyway, so all replies go with it.
    Step beside(const Sorted& sorted) {
        Step step{sorted.short_prompts, drafting_for(sorted.replies.size()).is_on()};
        for (const Speaker& reply : sorted.replies) step.seats.push_back(reply.seat);
        return step;
    }

    Step answer(const std::vector<Speaker>& replies) {
        Step step{rota_.pick(replies, environment_.now_ns())};
        step.drafts = step.seats.empty() || drafting_for(step.seats.size()).is_on();
        if (step.seats.size() < replies.size())
            log_once("replies take turns whenever that is faster than sharing batches, which evict their experts");
        if (!step.drafts) log_once("the draft is left out whenever it costs more time in reads than it saves");
        timed_ = {{}, environment_.now_ns(), seats_.waited_ns()};
        for (const Seat* seat : step.seats) timed_.seats.push_back({seat, *seat->request(), seat->tokens()});
        return step;
    }

    Step next_guest(const Sorted& sorted) {
        Seat* const guest = guests_->next(sorted, environment_.now_ns());
        return {std::vector(guest ? 1 : 0, guest), drafting_alone_.is_on()};
    }

    // A shared batch has less compute for a draft to save.
    Drafting& drafting_for(size_t replies) { return replies > 1 ? drafting_together_ : drafting_alone_; }

    void log_once(const char* line) {
        if (logged_.insert(line).second) log_(line);
    }

    Environment& environment_;
    Seats& seats_;
    const ScheduleMode mode_;
    const Log log_;
    std::set<std::string> logged_;

    Step last_;
    std::optional<Step> host_;  // while it has stepped aside
    Timed timed_;
    std::map<const Seat*, uint64_t> heard_ns_;
    Fairness fairness_;
    Rota rota_;
    std::optional<Guests> guests_;
    Drafting drafting_alone_, drafting_together_;
};

}  // namespace

std::unique_ptr<Schedule> make_measured_schedule(Environment& environment, Seats& seats, ScheduleMode mode, Log log) {
    return std::make_unique<MeasuredSchedule>(environment, seats, mode, std::move(log));
}

}  // namespace moe
