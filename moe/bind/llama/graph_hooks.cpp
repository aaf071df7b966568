// The substituting top-k.
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "llama-graph.h"
#include "llama-model.h"

namespace moe::hook {

ggml_tensor* route(const llm_graph_context& graph, const Routing& routing) {
    const ggml_expert_stream* experts = ggml_expert_stream_of(routing.experts);
    if (!experts) return nullptr;
    // A prompt needs nearly every expert anyway.
    const Settings& settings = graph.model.moe_stream->options.settings;
    const bool substitute = settings.subst > 0 && int64_t(graph.ubatch.n_tokens) <= settings.max_batch;
    if (!substitute || routing.top_k <= 0 || routing.selection->ne[0] != routing.experts->ne[2]) return nullptr;

    StreamedWeights& weights = StreamedWeights::of(experts);
    weights.routing(experts->layer).logits = routing.gating == LLAMA_EXPERT_GATING_FUNC_TYPE_SOFTMAX_WEIGHT;
    ggml_tensor* ids =
        build_choice(graph.ctx0, experts, routing.top_k, routing.selection, routing.probabilities, routing.input);
    // On the experts' device, where its hand-over serves their matmuls too.
    for (int i = 0; i < ggml_backend_sched_get_n_backends(graph.sched); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(graph.sched, i);
        if (ggml_backend_get_device(backend) == weights.device_of(weights.layout().bank(experts->layer)))
            ggml_backend_sched_set_tensor_backend(graph.sched, ids, backend);
    }
    return ids;
}

}  // namespace moe::hook
