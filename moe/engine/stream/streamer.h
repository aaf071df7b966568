// One model's streaming: what happens in a batch, from the router's ids to pinned slots.
//
// Batches take turns, so contexts may share a streamer. Within a batch nothing throws: the first
// error is kept, every later id becomes -1, and end_batch() reports it.
#pragma once

#include <thread>

#include "engine/predict/prefetcher.h"
#include "engine/predict/substitution.h"
#include "engine/predict/sweep.h"
#include "engine/stream/caretaker.h"
#include "engine/stream/crew.h"
#include "engine/stream/idle_memory.h"
#include "engine/stream/stages.h"
#include "engine/stream/trace_writer.h"

namespace moe {

class Streamer {
public:
    // One stage of a micro-batch, and the share of its tokens to count for it.
    struct Staging {
        Stage stage;
        int tokens;
        int later = 0;  // the pass's tokens after this micro-batch's
        int opens = 0;  // all of them, if this is its first micro-batch's first stage
    };
    struct Batch {
        int tokens = 0;
        const int32_t* token_ids = nullptr;         // or null
        bool decode = false;                        // however many tokens it has, as when a draft is verified
        bool dry = false;                           // kernels run, and no expert is read, as in a warm-up
        Impatience cancelled;                       // may be empty. Only the thread that began the batch asks it
        const std::atomic<bool>* ending = nullptr;  // once true, a prompt fails at its next layer
        std::optional<Staging> stage = {};
        bool guest = false;  // it runs in the middle of a pass, whose stage stays in the slots and goes on being read
    };
    // The predictor's input for one layer.
    struct Input {
        const float* values = nullptr;
        size_t count = 0;
    };

    Streamer(Environment& environment, Settings settings, Index index, Layout layout, Stores stores,
             std::vector<Mirror> mirrors, Log log);

    void begin_batch(Batch batch) noexcept;
    // The error, or nothing.
    std::string end_batch();
    // Whether this batch may end before its GPU does: it has pinned nothing, and no one will take its slots away.
    bool may_end_early() const {
        return visit_.prompt && !batch_.dry && !lender_ && stats_.handovers == handovers_before_;
    }

    // If this is not negative, the layer needs no route: its experts lie in order from that slot of their bank.
    int home(int layer);
    // The same, and if so it counts the route as served.
    int skip_route(int layer, int top_k);
    bool wants_input(int layer) const { return !visit_.prompt && !batch_.dry && prefetcher_.wants_input(layer); }
    // `ids` has a row of top_k for each token, `stride` bytes apart. With `cpu_helps`, each of the layer's matmuls must
    // do the CPU's share.
    void route(int layer, const void* ids, size_t stride, int top_k, int tokens, Input input, bool cpu_helps = false);
    // The same, choosing the ids with substitutes from [tokens][experts] scores.
    void choose(int layer, Substitution::Scores scores, int top_k, int tokens, Input input, int32_t* chosen,
                bool cpu_helps = false);
    // The route of the layer after this micro-batch's stage. Its reads start when the batch ends.
    void foresee(int layer, const void* ids, size_t stride, int top_k, int tokens);
    // Whether this pass has been using nearly every expert that it lacked.
    bool is_dense() const { return sweep_.is_dense(stage_.first, stage_.end); }
    int passes() const { return passes_; }
    // Does what can wait until the layer's matmuls are under way.
    void look_ahead();

    // Returns the route's ids, with -1 for those to be left zero.
    const int32_t* pin(int pass, Parts parts);
    const Lease& lease() const { return *lease_; }
    // A host slot's part, or zeros after an error. Any number of threads may call it.
    const uint8_t* wait(int position, int part);
    // Pins, waits for the parts before `parts`, and writes each id's slot within its bank. True if all parts are there.
    bool remap(int pass, int part, int parts, int32_t* slots);
    // streamer_sharing.cpp. The experts whose rows of a matmul the CPU computes, to which remap() gives no slot.
    const std::vector<int32_t>& cpu_share(Parts parts);
    // Before remap(), if there are any.
    void start_cpu_share(Crew::Task task);
    // Once the card's own kernel is under way. False if the batch has failed, and so the rows may be anything.
    bool finish_cpu_share();
    // Whether this layer has had to wait for a drive lately.
    bool stalls(int layer) const { return settings_.overlap && stalls_[layer] != 0; }

    void fail(const std::string& message);

    // Runs the batch's other reads, on its own thread. False if they threw, or if it has failed or is a warm-up.
    bool wait_for(const std::function<void(const Impatience&)>& reads);

    // The server is healthy, so the drive may be kept busy.
    void ready();
    // No batch will follow, so the hot set is saved now.
    void retire() { caretaker_->stop(); }

    const Settings& settings() const { return settings_; }
    const Index& index() const { return index_; }
    Predictor& predictor() { return prefetcher_.predictor(); }
    Shape live_shape() { return cache_.live_shape(); }
    IdleMemory& idle_memory() { return *idle_memory_; }
    // Not within a batch. Empties the first slots of that device's banks, for a pass to keep up to so many bytes in.
    // Each bank keeps room for a layer. Returns how many, by bank.
    std::vector<int> borrow_slots(int device, uint64_t bytes);
    void return_slots(const std::vector<int>& borrowed);
    Stats& stats() { return stats_; }
    // Everything but the device, which only the caller knows.
    Report report() const;
    // Why the trace was cut short, or nothing.
    std::string trace_error();

private:
    template <class Action>
    void attempt(Action action) {
        try {
            if (!failed_) action();
        } catch (const std::exception& error) {
            fail(error.what());
        }
    }
    bool sweeps() const { return visit_.prompt && !batch_.guest; }
    void enter(Stage stage);
    void copy_ids(int layer, const void* ids, size_t stride, int top_k, int tokens);
    void take_route(int layer, int top_k, int tokens, Input input, bool cpu_helps);
    void tell_prefetcher();
    bool has_landed(int position, int part) const;
    void give_to_crew(int position, int part);
    void wait_for_parts(int part, int parts);
    bool arrived(int part) const;
    void write_slots(int part, int32_t* slots);
    Prefetcher::Observer tracing_observer();

    Environment& environment_;
    const Settings settings_;
    const Index index_;
    const Layout layout_;
    Stats stats_;
    const std::unique_ptr<TraceWriter> trace_;
    Supply supply_;
    Cache cache_;
    Prefetcher prefetcher_;
    Sweep sweep_;
    Substitution substitution_;
    const Pages zeros_;
    const Impatience impatient_;

    std::mutex batch_mutex_;
    Batch batch_;
    std::thread::id batch_thread_;
    uint64_t batch_start_ = 0, remap_before_ = 0, handovers_before_ = 0;
    Stage stage_;
    int opening_ = 0;  // a pass's tokens, until its first route here
    Visit visit_;
    std::vector<int32_t> ids_, slot_of_expert_;
    std::vector<Cache::Prospect> prospects_;
    std::vector<uint8_t> at_hand_;
    std::vector<uint8_t> stalls_;  // by layer: a bit for each of its last routes
    const Lease no_lease_;
    const Lease* lease_ = &no_lease_;
    int passes_ = 1;
    bool looked_ahead_ = true, foresaw_ = false;

    std::optional<Input> untold_;  // the route's input, until the prefetcher has had it

    Parts shared_parts_{0};
    std::vector<int32_t> shared_;
    std::vector<RamTier::Place*> shared_places_;
    std::vector<std::pair<int, int>> landing_;  // positions and parts that the crew has yet to get
    std::optional<Crew> crew_;

    std::atomic<bool> failed_{false};
    std::mutex error_mutex_;
    std::string error_;

    std::optional<Lender> lender_;
    std::optional<IdleMemory> idle_memory_;
    bool has_borrowed_ = false;
    std::optional<Caretaker> caretaker_;  // last, since it fills the slots that the others have left
};

Report describe(const Index& index, const Layout& layout, const Settings& settings, const Cache& cache,
                const Stats& stats);

}  // namespace moe
