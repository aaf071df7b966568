// llama-server's loop in small: it picks a seat, fills a batch, and where that finds no cells it purges an idle seat or
// halves the batch and tries again, as upstream does. A host's batch has stages, between which it may step aside.
#pragma once

#include <list>
#include <mutex>

#include "conversations/conversations.h"
#include "tests/fake_seat.h"

namespace moe::test {

class FakeServer final : public Seats {
public:
    struct Options {
        int seats = 1, shared_cells = 0;
        StateKind kind = {};
        uint64_t store_bytes = GiB, queue_bytes = 64 * KiB;
        uint64_t token_ns = 20 * kMicrosecond;
        std::string root = "/home/prompts", key = "toy";
        ScheduleMode schedule = ScheduleMode::Batch;
        std::string record = "", replay = "";
        int batch_tokens = 512;
        int drafted = 0, rejected = 0;  // tokens for each batch that are right, and that are not
        bool can_step_aside = true;
    };
    // Threads that are kept after a server has ended may still write to it.
    struct Lines {
        std::mutex mutex;
        std::vector<std::string> all;
    };

    FakeServer(Environment& environment, Options options);

    std::shared_ptr<Ask> send(Ask ask);
    // It may then come in the middle of a batch.
    std::shared_ptr<Ask> send_later(Ask ask, uint64_t ns);
    void cancel(const Ask& ask);
    // One round of the loop, or a wait of at most that long for something to do.
    void step(uint64_t idle_ns = 10 * kMillisecond);
    // Sends it and runs the loop until it is answered.
    Ask ask(Ask ask);
    void idle(uint64_t ns);
    // Whether its answer is what computing its whole prompt gives.
    bool is_right(const Ask& ask) const;
    // As a context shift or a slot file does.
    void forget_origin(int seat) { seats_.at(seat).state.lineage.reset(); }
    void stop() { conversations_.reset(); }

    const PromptStore& store() const { return *conversations_->store(); }
    int count_lines(const char* piece) const;
    FakeSeat::World world;
    const Conversations::Counters& counters() const { return conversations_->counters(); }
    // For how long a batch of replies waits for experts.
    std::function<uint64_t(const Step&)> reads_ns = [](const Step&) { return 0; };
    uint64_t batches = 0;          // a hash of who was in each
    uint64_t longest_hook_ns = 0;  // for which the loop could serve nobody
    int retries = 0, purges = 0;

    const std::vector<Seat*>& all() const override { return all_; }
    int shared_cells() const override { return options_.shared_cells; }
    StateKind kind() const override { return options_.kind; }
    bool purge_idle() override;
    void offer_again(const Seat&) override;
    void offer_all_again() override { queue_.splice(queue_.begin(), deferred_); }
    void wake() override;
    bool passes_once() const override { return false; }
    bool can_step_aside() const override { return options_.can_step_aside; }
    int most_guest_tokens() const override { return 128; }
    uint64_t waited_ns() const override { return waited_ns_; }

private:
    using Batch = std::vector<std::pair<FakeSeat*, uint64_t>>;

    template <class Hook>
    void timed(Hook hook);
    void offer(std::shared_ptr<Ask> ask);
    void start(FakeSeat& seat);
    void add_prompt(FakeSeat& seat, Batch& batch);
    bool take_arrivals();
    void run_round();
    void decode(const Batch& batch, const Step& step);
    void compute(uint64_t ns, bool hosts);
    void answer(FakeSeat& seat, bool drafts);
    void release(FakeSeat& seat);

    Environment& environment_;
    const Options options_;
    const std::shared_ptr<Lines> lines_ = std::make_shared<Lines>();
    std::deque<FakeSeat> seats_;
    std::vector<Seat*> all_;
    std::vector<uint64_t> used_at_;
    std::list<std::shared_ptr<Ask>> queue_, deferred_;
    std::multimap<uint64_t, std::shared_ptr<Ask>> coming_;  // by time
    int last_id_ = 0;
    uint64_t waited_ns_ = 0;
    const std::unique_ptr<Signal> signal_;
    std::atomic<bool> woken_{false};
    std::optional<Conversations> conversations_;
};

}  // namespace moe::test
