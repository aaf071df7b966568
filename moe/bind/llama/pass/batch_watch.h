// Serves an ExpectedBatch: its checkpoints and its progress.
#pragma once

#include <map>

#include "bind/ggml/pass/outline.h"
#include "bind/llama/calls.h"
#include "bind/llama/state_pieces.h"

struct llama_ubatch;

namespace moe {

class BatchWatch {
public:
    explicit BatchWatch(const ExpectedBatch& batch) : batch_(batch) {}

    // Returns the tokens before its first break.
    uint32_t begin(uint32_t tokens);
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
};

}  // namespace moe
