// Runs all of a batch's micro-batches through one stage before any goes on to the next, so each expert is read once.
//
// A micro-batch needs only its own result of the stage before, and what earlier ones have left in this stage's layers.
// Upstream builds its graph, which is kept with its inputs and run a range at a time.
#pragma once

#include "bind/ggml/pass/slot_shelf.h"
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/pass/memory_mark.h"

namespace moe {

// For each token: the most that a batch may have live between stages, and with that its graphs and their inputs.
uint64_t live_bytes_per_token(const llama_context& context);
uint64_t kept_bytes_per_token(const llama_context& context);

// Once for each reason.
void note_rereading(ModelStream& stream, const std::string& reason);

class OnePass {
public:
    OnePass(llama_context& context, llama_memory_context_i& memory, hook::Process process);
    // After a failure, forgets the sequences whose state cannot be taken back.
    ~OnePass();

    // All is called from within each micro-batch's processing, in this order.

    // Takes this micro-batch and those that can join it through every stage but the last, which upstream's own loop
    // then takes, with the outputs.
    void run_ahead();
    // False if it has to be built.
    bool run_again(const llama_ubatch& batch, ggml_status& status);
    void allocated();
    // False if this micro-batch is not to be computed now, with the status to report.
    bool admit(Streamer::Batch& batch, ggml_status& status);
    // If it was admitted to a stage. `start` starts the graph. `passed` is told the nodes that it ran, where null is
    // the graph's start or end.
    ggml_status compute(const std::function<ggml_status()>& start,
                        const std::function<void(const ggml_tensor* from, const ggml_tensor* to)>& passed);
    void finish(ggml_status status);
    // Another batch has replaced the compute buffers, so its graphs must be built again.
    void forget_buffers() { buffers_.clear(); }

private:
    bool staged() const { return position_ - first_ < graphs_.size(); }
    PausedGraph& graph() { return graphs_[position_ - first_]; }
    const llama_ubatch& micro_batch(size_t position) const { return (*mark_.micro_batches())[position]; }
    size_t count_joining() const;
    int tokens_from(size_t position) const;
    void run_round();
    ggml_status run_kept(const llama_ubatch& batch);
    void plan();
    void find_room();
    bool can_join();
    Outline::Cut cut_before(int layer);
    void foresee(const Outline::Cut& cut);

    llama_context& context_;
    llama_memory_context_i& memory_;
    ModelStream& stream_;
    Keep& keep_;
    const hook::Process process_;

    const Outline::Appended appended_;
    MemoryMark mark_;
    MemoryMark::Restore rewind_;
    std::unique_ptr<Stages> stages_;
    std::vector<PausedGraph> graphs_;          // of the micro-batches from first_ on
    std::vector<PausedGraph::Shelf> shelves_;  // likewise
    std::optional<SlotShelf> in_slots_;
    IdleMemory::Account ram_;
    PausedGraph::Buffers buffers_;  // of the graph that was built last
    size_t first_ = 0, position_ = 0;
    uint64_t live_room_ = 0, input_room_ = 0;
    bool ahead_ = false, first_round_ = true, has_begun_ = false, gave_up_ = false;
    bool is_dense_ = false, blindly_dense_ = false;
    bool moved_ = false;     // the graph that is allocated has other addresses than at first
    bool scouting_ = false;  // a round that computes nothing, to learn which rows of a table the batch needs
    ggml_status failure_ = GGML_STATUS_SUCCESS;
};

}  // namespace moe
