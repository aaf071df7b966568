#include "bind/llama/routers.h"

#include <cstring>

#include "bind/llama/model_stream.h"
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

// By block.
std::map<int, RoutedLayer> routed_layers(ggml_cgraph* graph) {
    std::map<int, RoutedLayer> layers;
    for (int place = 0; place < ggml_graph_n_nodes(graph); ++place) {
        const ggml_tensor* node = ggml_graph_node(graph, place);
        if (node->op != GGML_OP_MUL_MAT_ID || strstr(node->src[0]->name, "_down_")) continue;
        if (!ggml_expert_stream_of(node->src[0]) && !(node->src[0]->flags & kRemoteFlag)) continue;
        RoutedLayer& layer =
            layers.try_emplace(*expert_block(node->src[0]->name), RoutedLayer{graph, {}}).first->second;
        // A model that loops comes to a layer again.
        if (layer.matmuls.empty() || layer.first()->src[2] == node->src[2]) layer.matmuls.push_back(place);
    }
    return layers;
}

Tap describe(ModelStream& stream, const llama_model& model, int block, const RoutedLayer& layer) {
    const FoundRouter found = find_router(layer, model, block, stream.fuses);
    if (stream.options.dry) return found.tap;
    if (found.tap == Tap::None) {
        if (stream.options.settings.prefetch != 0)
            stream.log_once(
                "prediction is off: this architecture's router has an input that its experts' hand-over cannot bring");
    } else if (const ggml_expert_stream* own = ggml_expert_stream_of(layer.first()->src[0])) {
        describe_router(*stream.weights, stream, own->layer, found.names);
    } else {
        stream.workers->describe_router(block, found.names);
    }
    return found.tap;
}

}  // namespace

void tap_routers(const llama_model& model, ggml_cgraph* graph) {
    ModelStream* const stream = model.moe_stream.get();
    if (!stream || stream->inherited()) return;
    const std::lock_guard lock(stream->taps_mutex);
    for (const auto& [block, layer] : routed_layers(graph)) {
        if (!stream->taps.count(block)) stream->taps[block] = describe(*stream, model, block, layer);
        const Tap tap = stream->taps[block];
        if (tap == Tap::None || tap == Tap::ExpertsInput) continue;
        ggml_tensor *const tensor = layer.tensor(tap), *ids = layer.first()->src[2];
        for (const int place : layer.matmuls) ggml_graph_node(graph, place)->src[3] = tensor;
        if (ggml_expert_stream_of(ids)) ids->src[2] = tensor;
    }
}

void describe_router(StreamedWeights& weights, const ModelFiles& files, int layer, const RouterNames& names) {
    weights.routing(layer).tapped = names.tapped;
    weights.streamer()->predictor().describe_router(layer, [names, &files](const Impatience& impatient) {
        const auto floats = [&](const std::string& name) { return read_floats(files, name, impatient); };
        const auto matrix = [&](const std::string& name) {
            return name.empty() ? Matrix() : Matrix(floats(name), int(files.tensors.at(name).shape[0]));
        };
        Router result{matrix(names.weights),
                      floats(names.norm),
                      floats(names.bias),
                      floats(names.selection_bias),
                      names.gating,
                      names.groups,
                      names.groups_used,
                      names.epsilon,
                      names.unnormed,
                      names.normed_twice,
                      {}};
        if (!names.mixer_up.empty()) result.mixer = Router::Mixer{matrix(names.mixer_down), matrix(names.mixer_up)};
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
