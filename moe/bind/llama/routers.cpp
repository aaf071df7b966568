#include "bind/llama/routers.h"

#include <cstring>

#include "llama-model.h"
#include "platform/platform.h"

namespace moe {
namespace {

std::string read_tensor(const ModelFiles& files, const TensorEntry& tensor, const Impatience& impatient) {
    return read_bytes(system_environment(), files.shards[tensor.shard], tensor.offset, tensor.bytes, impatient);
}

// Empty if the model has no such tensor.
std::vector<float> read_floats(const ModelFiles& files, const std::string& name, const Impatience& impatient) {
    const auto found = files.tensors.find(name);
    if (found == files.tensors.end()) return {};
    const TensorEntry& tensor = found->second;
    std::vector<float> values(tensor.shape[0] * tensor.shape[1] * tensor.shape[2]);
    const std::string raw = read_tensor(files, tensor, impatient);
    const ggml_to_float_t to_float = ggml_get_type_traits(ggml_type(tensor.type))->to_float;
    if (tensor.type == GGML_TYPE_F32) memcpy(values.data(), raw.data(), values.size() * sizeof(float));
    if (tensor.type != GGML_TYPE_F32 && to_float) to_float(raw.data(), values.data(), values.size());
    return values;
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

}  // namespace

const ggml_tensor* find_norm(const ggml_tensor* node) {
    for (int steps = 0; node && steps < 32; ++steps, node = node->src[0]) {
        if (node->op == GGML_OP_MUL && node->src[0]->op == GGML_OP_RMS_NORM) return node;
        if (node->op == GGML_OP_MUL_MAT) break;
    }
    return nullptr;
}

// Most architectures pass their router in; the others have theirs under the usual name.
std::optional<RouterNames> name_router(const ModelFiles& files, const llama_model& model, int block, int experts,
                                       const hook::Routing& routing) {
    const llama_layer& weights = model.layers[block];
    const std::string router = name_of(routing.router ? routing.router : weights.ffn_gate_inp);
    const auto found = files.tensors.find(router);
    if (found == files.tensors.end() || found->second.shape[1] != experts || found->second.shape[2] != 1) return {};

    const ggml_tensor* normed = find_norm(routing.input);
    const bool mixed = model.arch == LLM_ARCH_QWEN4EXP && normed && normed->src[1] == weights.hc_ffn_norm;
    return RouterNames{router,
                       name_of(normed ? normed->src[1] : nullptr),
                       name_of(routing.router_bias),
                       name_of(routing.selection_bias),
                       name_of(weights.hc_ffn_down_inject ? weights.hc_ffn_down_inject : weights.hc_ffn_down),
                       name_of(mixed ? weights.hc_ffn_up : nullptr),
                       routing.gating,
                       int(model.hparams.n_expert_groups),
                       int(model.hparams.n_group_used),
                       model.hparams.f_norm_rms_eps};
}

void describe_router(StreamedWeights& weights, const ModelFiles& files, int layer, const RouterNames& names) {
    weights.routing(layer).mixed = names.mixed();
    weights.streamer()->predictor().describe_router(layer, [names, &files](const Impatience& impatient) {
        const auto floats = [&](const std::string& name) { return read_floats(files, name, impatient); };
        const auto matrix = [&](const std::string& name) {
            return Matrix(floats(name), int(files.tensors.at(name).shape[0]));
        };
        Router result{matrix(names.weights),   floats(names.norm), floats(names.bias), floats(names.selection_bias),
                      gating_of(names.gating), names.groups,       names.groups_used,  {}};
        if (names.mixed())
            result.mixer = Router::Mixer{matrix(names.mixer_down), matrix(names.mixer_up), names.epsilon};
        return result;
    });
}

void describe_tables(StreamedWeights& weights, const ModelFiles& files) {
    const std::vector<Layer>& layers = weights.index().layers;
    for (int layer = 0; layer < int(layers.size()); ++layer) {
        const auto found = files.tensors.find(format("blk.%d.ffn_gate_tid2eid.weight", layers[layer].block));
        if (found == files.tensors.end() || found->second.type != GGML_TYPE_I32) continue;
        const auto read = [&files, tensor = found->second,
                           experts = layers[layer].experts](const Impatience& impatient) {
            RouteTable table{int(tensor.shape[0]), std::vector<int32_t>(tensor.bytes / sizeof(int32_t))};
            memcpy(table.experts.data(), read_tensor(files, tensor, impatient).data(), tensor.bytes);
            for (int32_t& expert : table.experts) expert = std::clamp(expert, 0, experts - 1);
            return table;
        };
        weights.streamer()->predictor().describe_table(layer, read);
    }
}

}  // namespace moe
