// What happens between two of a server's batches: who has the cells to go on, who of them does, where each new request
// starts from, and what is saved. A request that needs the drive waits by itself, while the others go on.
#pragma once

#include "conversations/schedule/cell_queue.h"
#include "conversations/schedule/schedule.h"
#include "conversations/store/prompt_store.h"

namespace moe {

class Conversations {
public:
    // A request is about to be given a seat.
    struct Arrival {
        Seat* seat;
        int shared;                      // with what the seat holds, if it may go on from there, or else 0
        std::vector<Seat*> others = {};  // whose state goes too
        Schedule::Prompt prompt = {};    // only during admit()
    };
    // Any thread may read them.
    struct Counters {
        std::atomic<uint64_t> asides{0}, solo_batches{0}, undrafted_batches{0};
    };

    Conversations(Environment& environment, Seats& seats, std::optional<StoreOptions> store,
                  std::unique_ptr<Schedule> schedule, Log log);

    // Each is false while a request has to wait, and it is then offered again: until a replay comes to it, and while
    // what it would replace is being saved.
    bool is_due(const Schedule::Prompt& prompt) { return schedule_->is_due(prompt); }
    bool admit(const Arrival& arrival);
    // An idle seat is emptied now.
    void purging(Seat& seat);
    // Pauses the requests that are to stay out of the next batch, and no others.
    void before_batch();
    const Step& step() const { return step_; }

    // For a step that hosts. See Schedule.
    bool wants_aside(double share, bool news) { return schedule_->wants_aside(share, news); }
    // `round` runs the server's loop once, and is false if the host cannot go on.
    void step_aside(const std::function<bool()>& round);
    bool is_aside() const { return is_aside_; }

    // A request goes on from that many of its seat's tokens.
    void reused(Seat& seat, int tokens);
    void checkpoint_at_user(Seat& seat, Checkpoint checkpoint);

    // Whether the seat's request had no part in the batch that has just failed.
    bool stood_by(const Seat& seat) const;

    // A word for what the seat's request is doing.
    const char* describe(const Seat& seat) const;
    const Counters& counters() const { return counters_; }
    // Null if it is off.
    const PromptStore* store() const { return store_.get(); }

private:
    struct Start {
        int request;
        std::unique_ptr<Recall> recall = nullptr;
        bool recalled = false;
        int shared = 0;
        int seen = 0;  // of its prompt, in any earlier one
    };
    struct Round {
        std::vector<Seat*> going;
        bool awaits_drive = false;
    };

    void wait_for_round();
    Round decide();
    void take(Step step);
    void count(const Step& step);
    bool make_way(const Arrival& arrival);
    bool prepare(Seat& seat);
    bool borrow(Seat& seat);

    Environment& environment_;
    Seats& seats_;
    CellQueue cell_queue_;
    const std::unique_ptr<PromptStore> store_;
    const std::unique_ptr<Schedule> schedule_;
    Step step_;
    bool is_aside_ = false;
    Counters counters_;
    std::map<const Seat*, Start> starts_;
    std::map<const Seat*, int> last_asked_;  // the tokens of each seat's last request
    std::vector<Arrival> turned_away_;
    Round last_;
    uint64_t last_ended_ns_ = 0;
};

}  // namespace moe
