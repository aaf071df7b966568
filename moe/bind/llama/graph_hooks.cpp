#include "bind/llama/model_stream.h"
#include "llama-graph.h"
#include "llama-model.h"

namespace moe::hook {
namespace {

// The streams before mixing are read again after the experts, so naming them here changes no allocation.
ggml_tensor* unmixed_streams(const ggml_tensor* input) {
    const ggml_tensor* norm = find_norm(input);
    return norm ? norm->src[0]->src[0] : nullptr;
}

bool is_on_worker(const ggml_tensor* weight) {
    return weight && (weight->flags & kRemoteFlag);
}

ggml_tensor* choose(const llm_graph_context& graph, const ggml_expert_stream* experts, const Routing& routing) {
    StreamedWeights& weights = StreamedWeights::of(experts);
    ggml_tensor* ids =
        build_choice(graph.ctx0, experts, routing.top_k, routing.selection, routing.probabilities,
                     weights.routing(experts->layer).mixed ? unmixed_streams(routing.input) : routing.input);
    // On the experts' device, where its hand-over serves their matmuls too.
    for (int i = 0; i < ggml_backend_sched_get_n_backends(graph.sched); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(graph.sched, i);
        if (ggml_backend_get_device(backend) == weights.device_of(weights.layout().bank(experts->layer)))
            ggml_backend_sched_set_tensor_backend(graph.sched, ids, backend);
    }
    return ids;
}

}  // namespace

ggml_tensor* route(const llm_graph_context& graph, const Routing& routing) {
    if (is_on_worker(routing.experts)) {
        ModelStream& stream = *graph.model.moe_stream;
        const int block = *expert_block(routing.experts->name);
        const auto name = [&](int experts) { return name_router(stream, graph.model, block, experts, routing); };
        if (!stream.options.dry) stream.workers->describe_router(block, name);
    }
    ggml_expert_stream* experts = ggml_expert_stream_of(routing.experts);
    if (!experts) return nullptr;
    ModelStream& stream = *graph.model.moe_stream;
    if (!stream.described[experts->layer].exchange(true) && stream.streamer()) {
        stream.weights->routing(experts->layer).logits = routing.gating == LLAMA_EXPERT_GATING_FUNC_TYPE_SOFTMAX_WEIGHT;
        const Layer& layer = stream.weights->index().layers[experts->layer];
        if (const auto names = name_router(stream, graph.model, layer.block, layer.experts, routing))
            describe_router(*stream.weights, stream, experts->layer, *names);
    }
    // A prompt needs nearly every expert anyway.
    const Settings& settings = stream.options.settings;
    const bool substitute = settings.subst > 0 && int64_t(graph.ubatch.n_tokens) <= settings.max_batch;
    const bool own_top_k = routing.top_k > 0 && routing.selection->ne[0] == routing.experts->ne[2];
    return substitute && own_top_k ? choose(graph, experts, routing) : nullptr;
}

void tap(const llama_model& model, ggml_tensor* matmul) {
    const ggml_expert_stream* experts = ggml_expert_stream_of(matmul->src[0]);
    const bool mixed =
        experts ? experts->part + 1 < experts->parts && model.moe_stream->weights->routing(experts->layer).mixed
                : is_on_worker(matmul->src[0]) && model.moe_stream->workers->takes_streams(matmul->src[0]);
    if (mixed) matmul->src[3] = unmixed_streams(matmul->src[1]);
}

}  // namespace moe::hook
