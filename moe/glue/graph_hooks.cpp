#include "glue/hooks.h"
#include "glue/model_stream.h"
#include "llama-graph.h"
#include "llama-model.h"

namespace moe::hook {
namespace {

// The MUL(RMS_NORM(x), weights) that a router's input comes from, through any reshaping and mixing.
const ggml_tensor* find_norm(const ggml_tensor* node) {
    for (int steps = 0; node && steps < 32; ++steps, node = node->src[0]) {
        if (node->op == GGML_OP_MUL && node->src[0]->op == GGML_OP_RMS_NORM) return node;
        if (node->op == GGML_OP_MUL_MAT) break;
    }
    return nullptr;
}

// From the file: a copy on a GPU, or a repacked one, is not to be had in the middle of a graph.
std::vector<float> read_floats(const ModelStream& stream, const std::string& name) {
    const auto found = stream.tensors.find(name);
    if (found == stream.tensors.end()) return {};
    const TensorEntry& tensor = found->second;
    std::vector<float> values(tensor.shape[0] * tensor.shape[1] * tensor.shape[2]);
    std::vector<uint8_t> raw(tensor.bytes);
    stream.shards[tensor.shard]->read(tensor.offset, raw.data(), raw.size());
    const ggml_to_float_t to_float = ggml_get_type_traits(ggml_type(tensor.type))->to_float;
    if (tensor.type == GGML_TYPE_F32) memcpy(values.data(), raw.data(), values.size() * sizeof(float));
    if (tensor.type != GGML_TYPE_F32 && to_float) to_float(raw.data(), values.data(), values.size());
    return values;
}

Matrix read_matrix(const ModelStream& stream, const std::string& name) {
    return Matrix(read_floats(stream, name), int(stream.tensors.at(name).shape[0]));
}

Router::Gating gating_of(int function) {
    switch (function) {
        case LLAMA_EXPERT_GATING_FUNC_TYPE_SIGMOID:
            return Router::Gating::Sigmoid;
        case LLAMA_EXPERT_GATING_FUNC_TYPE_SQRT_SOFTPLUS:
            return Router::Gating::SqrtSoftplus;
        case LLAMA_EXPERT_GATING_FUNC_TYPE_SOFTMAX_WEIGHT:
            return Router::Gating::Identity;
        default:
            return Router::Gating::Softmax;
    }
}

std::string name_of(const ggml_tensor* tensor) {
    return tensor ? tensor->name : "";
}

// Most architectures pass their router in; the others have theirs under the usual name.
void describe_router(ModelStream& stream, const llama_model& model, int layer, const Routing& routing) {
    const llama_layer& weights = model.layers[stream.index->layers[layer].block];
    const std::string router = name_of(routing.router ? routing.router : weights.ffn_gate_inp);
    const auto found = stream.tensors.find(router);
    if (found == stream.tensors.end() || found->second.shape[1] != stream.index->layers[layer].experts ||
        found->second.shape[2] != 1)
        return;

    const ggml_tensor* norm = find_norm(routing.input);
    const bool mixed = model.arch == LLM_ARCH_QWEN4EXP && norm && norm->src[1] == weights.hc_ffn_norm;
    stream.routing[layer].mixed = mixed;
    const std::string down = name_of(weights.hc_ffn_down_inject ? weights.hc_ffn_down_inject : weights.hc_ffn_down);
    const llama_hparams& hparams = model.hparams;
    stream.streamer->describe_router(layer, [=, &stream, &hparams, up = name_of(weights.hc_ffn_up),
                                             norm = name_of(norm ? norm->src[1] : nullptr),
                                             bias = name_of(routing.router_bias),
                                             selection = name_of(routing.selection_bias), gating = routing.gating] {
        Router result{read_matrix(stream, router), read_floats(stream, norm),
                      read_floats(stream, bias),   read_floats(stream, selection),
                      gating_of(gating),           int(hparams.n_expert_groups),
                      int(hparams.n_group_used),   {}};
        if (mixed)
            result.mixer = Router::Mixer{read_matrix(stream, down), read_matrix(stream, up), hparams.f_norm_rms_eps};
        return result;
    });
}

// The streams before mixing are read again after the experts, so naming them here changes no allocation.
ggml_tensor* unmixed_streams(const ggml_tensor* input) {
    const ggml_tensor* norm = find_norm(input);
    return norm ? norm->src[0]->src[0] : nullptr;
}

void choose_on_cpu(ggml_tensor* node, int thread, int, void*) {
    if (thread != 0) return;
    ggml_expert_stream* stream = ggml_expert_stream_of(node);
    const ggml_tensor* input = stream->call->input(stream, node);
    const ggml_expert_route route = {int32_t(node->ne[0]),
                                     int32_t(node->ne[1]),
                                     nullptr,
                                     0,
                                     static_cast<const float*>(node->src[0]->data),
                                     static_cast<const float*>(node->src[1]->data),
                                     input ? static_cast<const float*>(input->data) : nullptr};
    stream->call->claim(stream, node);
    stream->call->route(stream, &route, static_cast<int32_t*>(node->data));
}

ggml_tensor* build_choice(const llm_graph_context& graph, ModelStream& stream, ggml_expert_stream* experts,
                          const Routing& routing) {
    const auto packed = [&](ggml_tensor* t) { return ggml_is_contiguous(t) ? t : ggml_cont(graph.ctx0, t); };
    ggml_tensor* sources[] = {packed(routing.selection), packed(routing.probabilities),
                              stream.routing[experts->layer].mixed ? unmixed_streams(routing.input) : routing.input};
    ggml_tensor* ids = ggml_custom_4d(graph.ctx0, GGML_TYPE_I32, routing.top_k, routing.selection->ne[1], 1, 1, sources,
                                      3, choose_on_cpu, 1, nullptr);
    ggml_expert_stream_attach(ids, experts);
    // On the experts' device, where its hand-over serves their matmuls too.
    for (int i = 0; i < ggml_backend_sched_get_n_backends(graph.sched); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(graph.sched, i);
        if (ggml_backend_get_device(backend) == stream.devices[stream.layout.bank(experts->layer).placement.device]) {
            ggml_backend_sched_set_tensor_backend(graph.sched, ids, backend);
        }
    }
    return ids;
}

}  // namespace

ggml_tensor* route(const llm_graph_context& graph, const Routing& routing) {
    ggml_expert_stream* experts = ggml_expert_stream_of(routing.experts);
    if (!experts) return nullptr;
    ModelStream& stream = *graph.model.moe_stream;
    if (stream.streamer && !stream.routing[experts->layer].described.exchange(true)) {
        stream.routing[experts->layer].logits = routing.gating == LLAMA_EXPERT_GATING_FUNC_TYPE_SOFTMAX_WEIGHT;
        describe_router(stream, graph.model, experts->layer, routing);
    }
    // A prompt needs nearly every expert anyway.
    const bool substitute = stream.settings.subst > 0 && int64_t(graph.ubatch.n_tokens) <= stream.settings.max_batch;
    const bool own_top_k = routing.top_k > 0 && routing.selection->ne[0] == routing.experts->ne[2];
    return substitute && own_top_k ? build_choice(graph, stream, experts, routing) : nullptr;
}

void tap(const llama_model& model, ggml_tensor* matmul) {
    const ggml_expert_stream* experts = ggml_expert_stream_of(matmul->src[0]);
    if (experts && experts->part + 1 < experts->parts && model.moe_stream->routing[experts->layer].mixed) {
        matmul->src[3] = unmixed_streams(matmul->src[1]);
    }
}

}  // namespace moe::hook
