// Runs all of a batch's micro-batches through one stage before any goes on to the next, so each expert is read once.
//
// A micro-batch needs only its own result of the stage before, and what earlier ones have left in this stage's layers.
// It is built as upstream builds it, every time, and only a range of its graph is run.
#pragma once

#include "bind/ggml/paused_graph.h"
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/pass/memory_mark.h"

namespace moe {

// The most that a batch may keep between stages, for each token.
uint64_t kept_bytes_per_token(const llama_model& model);

class OnePass {
public:
    OnePass(llama_context& context, llama_memory_context_i& memory);
    // After a failure, forgets the sequences whose state cannot be taken back.
    ~OnePass();

    // Runs every stage but the last, which upstream's own loop then takes, with the outputs.
    void run_ahead(const hook::Process& process);

    // The rest is called from within each micro-batch's processing.

    void allocated();
    // False if this micro-batch is not to be computed now, with the status to report.
    bool admit(Streamer::Batch& batch, ggml_status& status);
    // The nodes that it runs. Null is the graph's start or end.
    const ggml_tensor* from() const { return staged() ? cut_before(stage_) : nullptr; }
    const ggml_tensor* to() const { return staged() ? cut_before(stage_ + 1) : nullptr; }
    ggml_status compute(const std::function<ggml_status()>& whole);
    void finish(ggml_status status);

private:
    bool staged() const { return position_ < graphs_.size(); }
    bool in_last_stage() const { return stage_ + 1 >= stages_.size(); }
    const ggml_tensor* cut_before(size_t stage) const;
    void run_round(const hook::Process& process);
    int tokens_from(size_t position) const;
    void plan();
    bool can_join();
    void fall_back(const std::string& reason);

    llama_context& context_;
    llama_memory_context_i& memory_;
    ModelStream& stream_;
    MemoryMark mark_;

    std::vector<Stage> stages_;
    // The first micro-batches. The rest, if any, run whole once these are done.
    std::vector<PausedGraph> graphs_;
    std::map<int, const ggml_tensor*> cuts_;  // of the graph that is allocated
    size_t stage_ = 0, position_ = 0;
    uint64_t kept_bytes_ = 0;
    bool ahead_ = false, first_round_ = true;
    bool moved_ = false;     // the graph that is allocated has other addresses than at first
    bool scouting_ = false;  // a round that computes nothing, to learn which rows of a table the batch needs
    ggml_status failure_ = GGML_STATUS_SUCCESS;
};

}  // namespace moe
