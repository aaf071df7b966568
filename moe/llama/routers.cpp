#include "llama/routers.h"

#include <cstring>

#include "llama-model.h"
#include "os/system.h"

namespace moe {
namespace {

std::string read_tensor(const ModelStream& stream, const TensorEntry& tensor, const Impatience& impatient) {
    return read_bytes(system_environment(), stream.shards[tensor.shard], tensor.offset, tensor.bytes, impatient);
}

// Empty if the model has no such tensor.
std::vector<float> read_floats(const ModelStream& stream, const std::string& name, const Impatience& impatient) {
    const auto found = stream.tensors.find(name);
    if (found == stream.tensors.end()) return {};
    const TensorEntry& tensor = found->second;
    std::vector<float> values(tensor.shape[0] * tensor.shape[1] * tensor.shape[2]);
    const std::string raw = read_tensor(stream, tensor, impatient);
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
void describe_router(ModelStream& stream, const llama_model& model, int layer, const hook::Routing& routing) {
    const Layer& experts = stream.weights->index().layers[layer];
    const llama_layer& weights = model.layers[experts.block];
    const std::string router = name_of(routing.router ? routing.router : weights.ffn_gate_inp);
    const auto found = stream.tensors.find(router);
    if (found == stream.tensors.end() || found->second.shape[1] != experts.experts || found->second.shape[2] != 1)
        return;

    const ggml_tensor* normed = find_norm(routing.input);
    const bool mixed = model.arch == LLM_ARCH_QWEN4EXP && normed && normed->src[1] == weights.hc_ffn_norm;
    stream.weights->routing(layer).mixed = mixed;
    const std::string down = name_of(weights.hc_ffn_down_inject ? weights.hc_ffn_down_inject : weights.hc_ffn_down),
                      up = name_of(weights.hc_ffn_up), norm = name_of(normed ? normed->src[1] : nullptr),
                      bias = name_of(routing.router_bias), selection = name_of(routing.selection_bias);
    const int groups = int(model.hparams.n_expert_groups), groups_used = int(model.hparams.n_group_used);
    const float epsilon = model.hparams.f_norm_rms_eps;
    const Router::Gating gating = gating_of(routing.gating);
    stream.streamer()->predictor().describe_router(layer, [=, &stream](const Impatience& impatient) {
        const auto floats = [&](const std::string& name) { return read_floats(stream, name, impatient); };
        const auto matrix = [&](const std::string& name) {
            return Matrix(floats(name), int(stream.tensors.at(name).shape[0]));
        };
        Router result{matrix(router), floats(norm), floats(bias), floats(selection), gating, groups, groups_used, {}};
        if (mixed) result.mixer = Router::Mixer{matrix(down), matrix(up), epsilon};
        return result;
    });
}

void describe_tables(ModelStream& stream) {
    const std::vector<Layer>& layers = stream.weights->index().layers;
    for (int layer = 0; layer < int(layers.size()); ++layer) {
        const auto found = stream.tensors.find(format("blk.%d.ffn_gate_tid2eid.weight", layers[layer].block));
        if (found == stream.tensors.end() || found->second.type != GGML_TYPE_I32) continue;
        const auto read = [&stream, tensor = found->second,
                           experts = layers[layer].experts](const Impatience& impatient) {
            RouteTable table{int(tensor.shape[0]), std::vector<int32_t>(tensor.bytes / sizeof(int32_t))};
            memcpy(table.experts.data(), read_tensor(stream, tensor, impatient).data(), tensor.bytes);
            for (int32_t& expert : table.experts) expert = std::clamp(expert, 0, experts - 1);
            return table;
        };
        stream.streamer()->predictor().describe_table(layer, read);
    }
}

}  // namespace moe
