// A batch's way from libllama and the backends into the streamer.
#include <numeric>

#include "glue/budget.h"
#include "glue/hooks.h"
#include "glue/model_stream.h"
#include "llama-impl.h"
#include "llama-model.h"
#include "pymoe.h"

namespace moe {
namespace {

constexpr uint64_t kStuckNs = 1'000'000'000;  // a healthy read must not fail because some other client left
std::atomic<uint64_t> interrupts{0};

ModelStream& owner(ggml_expert_stream* stream) {
    return *static_cast<ModelStream*>(stream->owner);
}
Streamer& streamer(ggml_expert_stream* stream) {
    return *owner(stream).streamer;
}

bool claim(ggml_expert_stream* stream, const ggml_tensor* ids) {
    ModelStream& self = owner(stream);
    const bool same_layer = std::exchange(self.claimed_layer, stream->layer) == stream->layer;
    return std::exchange(self.claimed_ids, ids) != ids || !same_layer;
}

const ggml_tensor* input(ggml_expert_stream* stream, const ggml_tensor* node) {
    if (!streamer(stream).wants_input(stream->layer)) return nullptr;
    const bool matmul = node->op == GGML_OP_MUL_MAT_ID, mixed = owner(stream).routing[stream->layer].mixed;
    const ggml_tensor* tensor = node->src[!matmul ? 2 : mixed ? 3 : 1];
    const int64_t tokens = node->ne[matmul ? 2 : 1];
    if (!tensor || tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor)) return nullptr;
    if (!mixed && ggml_nrows(tensor) != tokens) return nullptr;  // already weighted for each expert
    owner(stream).routing[stream->layer].input_width = int(ggml_nelements(tensor) / tokens);
    return tensor;
}

void route(ggml_expert_stream* stream, const ggml_expert_route* given, int32_t* chosen) {
    const ModelStream::Routing& routing = owner(stream).routing[stream->layer];
    const Streamer::Input values{given->input, size_t(routing.input_width) * given->tokens};
    if (given->ids)
        return streamer(stream).route(stream->layer, given->ids, given->ids_stride, given->top_k, given->tokens,
                                      values);
    streamer(stream).choose(stream->layer, {given->scores, given->probabilities, routing.logits}, given->top_k,
                            given->tokens, values, chosen);
}

// Null if the copy may be read with other ids than those of the split's first node.
const ggml_tensor* ids_for_copy(const llama_model& model, const ggml_tensor* copy, ggml_cgraph* split) {
    const ggml_tensor* node = ggml_graph_n_nodes(split) ? ggml_graph_node(split, 0) : nullptr;
    const bool alone =
        node && node->op == GGML_OP_MUL_MAT_ID && node->src[0] == copy && model.arch != LLM_ARCH_INKLING2_LOOP;
    return alone ? node->src[2] : nullptr;
}

void route_for_copy(ggml_expert_stream* stream, ggml_backend_t backend, const ggml_tensor* ids, int experts) {
    std::vector<int32_t> values(ids ? ggml_nbytes(ids) / sizeof(int32_t) : experts);
    std::iota(values.begin(), values.end(), 0);
    if (ids) ggml_backend_tensor_get_async(backend, ids, values.data(), 0, ggml_nbytes(ids));
    ggml_backend_synchronize(backend);
    streamer(stream).route(stream->layer, values.data(), ids ? ids->nb[1] : sizeof(int32_t), ids ? int(ids->ne[0]) : 1,
                           ids ? int(ids->ne[1]) : experts, {});
    ++streamer(stream).stats().offloaded_prompts;
}

}  // namespace

const ggml_expert_calls kExpertCalls = {
    claim,
    input,
    route,
    [](ggml_expert_stream* s) -> int32_t { return streamer(s).passes(); },
    [](ggml_expert_stream* s) { streamer(s).look_ahead(); },
    [](ggml_expert_stream* s, int32_t pass) { return streamer(s).pin(pass, s->part); },
    [](ggml_expert_stream* s, int32_t* count) {
        *count = int32_t(streamer(s).lease().experts.size());
        return streamer(s).lease().experts.data();
    },
    [](ggml_expert_stream* s, int32_t position) -> const void* { return streamer(s).wait(position, s->part); },
    [](ggml_expert_stream* s, int32_t pass, int32_t parts, int32_t* slots) {
        streamer(s).remap(pass, s->part, parts, slots);
    },
    [](ggml_expert_stream* s) { return streamer(s).stalled(s->layer); },
};

hook::Batch::Batch(const llama_model& model, ggml_backend_sched_t scheduler, int tokens, ggml_abort_callback abort,
                   void* abort_data)
    : model_(model.moe_stream && model.moe_stream->streamer ? &model : nullptr), scheduler_(scheduler) {
    if (!model_) return;
    const auto cancelled = [abort, abort_data, before = interrupts.load()](uint64_t waited) {
        return (waited > kStuckNs && interrupts != before) || (abort && abort(abort_data));
    };
    model.moe_stream->streamer->begin_batch({tokens, load_context().warming_up > 0, cancelled});
    model.moe_stream->claimed_layer = -1;
}

ggml_status hook::Batch::finish(ggml_status status) {
    if (!model_) return status;
    ModelStream& stream = *std::exchange(model_, nullptr)->moe_stream;
    if (std::uncaught_exceptions() == 0) ggml_backend_sched_synchronize(scheduler_);
    const std::string error = stream.streamer->end_batch();
    const std::lock_guard lock(stream.error_mutex);
    stream.batch_error = error;
    if (error.empty()) return status;
    LLAMA_LOG_ERROR("moe-stream: %s\n", error.c_str());
    // Never ABORTED of our own accord: the server takes that for a full KV cache, and retries.
    return status == GGML_STATUS_SUCCESS ? GGML_STATUS_FAILED : status;
}

bool hook::copy_experts(const llama_model& model, ggml_backend_t backend, const ggml_tensor* weights, ggml_tensor* copy,
                        ggml_cgraph* split) {
    ggml_expert_stream* stream = ggml_expert_stream_of(weights);
    if (!stream) return false;
    const ggml_tensor* ids = ids_for_copy(model, copy, split);
    if (ids && ggml_is_empty(ids)) return true;
    if (claim(stream, ids)) route_for_copy(stream, backend, ids, int(weights->ne[2]));

    Streamer& source = streamer(stream);
    for (int pass = 0; pass < source.passes(); ++pass) {
        source.pin(pass, stream->part);
        source.look_ahead();
        const std::vector<int32_t>& experts = source.lease().experts;
        for (size_t i = 0; i < experts.size(); ++i) {
            ggml_backend_tensor_set_async(backend, copy, source.wait(int(i), stream->part), experts[i] * weights->nb[2],
                                          weights->nb[2]);
        }
        ggml_backend_synchronize(backend);
        if (experts.empty()) ggml_backend_tensor_memset(copy, 0, 0, ggml_nbytes(copy));  // a warm-up, or a failed batch
    }
    return true;
}

}  // namespace moe

void pymoe_interrupt(void) {
    ++moe::interrupts;
}
