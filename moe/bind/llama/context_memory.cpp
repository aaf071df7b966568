// The memory that a context takes, or lets the experts have.
#include "bind/ggml/devices.h"
#include "bind/llama/calls.h"
#include "bind/llama/growing_cells.h"
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "engine/plan/plan.h"
#include "llama-context.h"
#include "llama-model.h"

namespace moe {

void hook::memory_created(llama_context& context) {
    const std::shared_ptr<ModelStream>& stream = context.get_model().moe_stream;
    if (!stream || !stream->streamer()) return;
    ContextStream& own = ContextStream::of(context);
    own.model = stream;
    own.cells = std::make_unique<GrowingCells>(context.get_memory(), *stream->weights);
    own.checkpoints = std::make_unique<IdleMemory::Account>(stream->streamer()->idle_memory(), IdleMemory::kRam);
}

bool hook::has_room_for_hidden_states(const llama_context& context) {
    return !context.get_model().moe_stream || context.n_batch() <= kSmallestBatch;
}

void claim_for_checkpoints(llama_context& context, uint64_t bytes) {
    if (const auto& account = ContextStream::of(context).checkpoints) account->claim(bytes);
}

void hold_scratch(const llama_context& context) {
    const llama_hparams& shape = context.get_model().hparams;
    uint64_t top_k = 0;
    for (uint32_t layer = 0; layer < shape.n_layer(); ++layer)
        top_k = std::max<uint64_t>(top_k, shape.n_expert_used(layer));
    const uint64_t bytes = kLeastScratch + scratch_beyond_least(context.n_ubatch() * top_k * shape.n_embd);
    for (int i = 0; i < ggml_backend_sched_get_n_backends(context.get_sched()); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(context.get_sched(), i);
        const ggml_backend_hold_t hold = hold_of(ggml_backend_get_device(backend));
        if (const uint64_t held = hold ? hold(backend, bytes) : bytes; held < bytes)
            log_line(format("%s holds only %s of the %s that a long prompt may need, so one can fail",
                            ggml_backend_name(backend), format_size(held).c_str(), format_size(bytes).c_str()));
    }
}

}  // namespace moe
