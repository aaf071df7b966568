// Serves an ExpectedBatch: its checkpoints, its progress and its guests.
#pragma once

#include <map>

#include "bind/ggml/pass/outline.h"
#include "bind/llama/aside/guest_memory.h"
#include "bind/llama/calls.h"
#include "bind/llama/state_pieces.h"

struct llama_ubatch;

namespace moe {

class BatchWatch {
public:
    explicit BatchWatch(const ExpectedBatch& batch) : batch_(batch) {}

    // Keep the result until its micro-batches are done.
    [[nodiscard]] std::shared_ptr<void> begin(llama_context& context, llama_memory_context_i& memory, uint32_t tokens);
    uint32_t until_first_break() const { return batch_.breaks.empty() ? tokens_ : batch_.breaks[0].after; }
    bool has_guests() const { return batch_.guests && batch_.guests->present; }
    // Before a micro-batch is applied or goes on, and after the last. True if guests have run.
    bool offer_aside(llama_context& context);
    bool is_abandoned() const { return abandoned_; }
    // A micro-batch has run the nodes [from, to), which count as that many tokens.
    void passed(llama_context& context, const llama_ubatch& batch, const ggml_tensor* from, const ggml_tensor* to,
                int tokens);

private:
    // A layer's state is that of the break only until the next micro-batch runs it, so it is copied stage by stage.
    struct Checkpoint {
        uint8_t* body = nullptr;
        Pieces pieces;
    };

    static Checkpoint take(llama_context& context, llama_seq_id sequence, const ExpectedBatch::Checkpoint& room);

    const ExpectedBatch& batch_;
    std::map<std::pair<int32_t, llama_seq_id>, Checkpoint> checkpoints_;
    std::map<int32_t, int32_t> ends_;  // by a micro-batch's first token: its tokens and all those before
    uint32_t tokens_ = 0, seen_ = 0, done_ = 0;
    std::optional<GuestMemory> guest_memory_;  // while the batch runs
    bool abandoned_ = false;
};

// Of the batch that is under way, or null.
BatchWatch* watch_of(const llama_context& context);

}  // namespace moe
