#include "bind/llama/router_graph.h"

#include <algorithm>
#include <unordered_set>

#include "bind/ggml/pass/outline.h"
#include "ggml-impl.h"
#include "llama-model.h"

namespace moe {
namespace {

constexpr int kFarthestHoist = 20;  // Vulkan may run a node before any of so many that precede it
constexpr int kMostSteps = 32;

bool is_weight(const ggml_tensor* tensor) {
    return tensor && tensor->op == GGML_OP_NONE && tensor->buffer;
}

std::string name_of(const ggml_tensor* tensor) {
    return tensor ? tensor->name : "";
}

ggml_tensor* without_reshapes(ggml_tensor* tensor) {
    while (tensor->op == GGML_OP_RESHAPE) tensor = tensor->src[0];
    return tensor;
}

// From a layer's ids back to its router's matmul.
struct Choice {
    explicit Choice(const ggml_tensor* ids) {
        const ggml_tensor* node = ids;
        for (int steps = 0; node && steps < kMostSteps && node->op != GGML_OP_MUL_MAT; ++steps, node = node->src[0]) {
            const bool has_gating = gating != Gating::Identity;
            if (node->op == GGML_OP_ADD && is_weight(node->src[1]))
                (has_gating || selection_bias ? bias : selection_bias) = node->src[1];
            if (node->op == GGML_OP_SET_ROWS) grouped = true;
            if (node->op == GGML_OP_SOFT_MAX) gating = Gating::Softmax;
            if (node->op == GGML_OP_UNARY)
                gating = ggml_get_unary_op(node) == GGML_UNARY_OP_SIGMOID ? Gating::Sigmoid : Gating::SqrtSoftplus;
        }
        if (node && node->op == GGML_OP_MUL_MAT && is_weight(node->src[0])) logits = node;
    }

    const ggml_tensor *logits = nullptr, *bias = nullptr, *selection_bias = nullptr;
    Gating gating = Gating::Identity;
    bool grouped = false;
};

// The norm that an input comes from, through any reshaping, scaling and mixing.
struct Norm {
    explicit Norm(const ggml_tensor* input) {
        const auto normalizes = [](const ggml_tensor* n) { return n->op == GGML_OP_RMS_NORM || n->op == GGML_OP_NORM; };
        const ggml_tensor* node = input;
        for (int steps = 0; node && steps < kMostSteps && node->op != GGML_OP_MUL_MAT; ++steps, node = node->src[0]) {
            if (node->op == GGML_OP_ADD && !is_weight(node->src[1]) && node == input) return;  // the residual itself
            if (node->op != GGML_OP_MUL) {
                repeated |= normalizes(node);
                continue;
            }
            const ggml_tensor* normed = node->src[0]->op == GGML_OP_SCALE ? node->src[0]->src[0] : node->src[0];
            if (!normalizes(normed)) continue;
            weights = root_of(node->src[1]);
            residual = normed->src[0];
            return;
        }
    }

    const ggml_tensor* weights = nullptr;
    ggml_tensor* residual = nullptr;
    bool repeated = false;  // without weights
};

// Naming such a tensor as a matmul's source changes no allocation, on which a back end's fusions may depend.
bool outlives(const RoutedLayer& layer, const ggml_tensor* tensor) {
    const int matmul = layer.matmuls.back();
    std::unordered_set<const ggml_tensor*> results = {layer.graph->nodes[matmul]};
    for (int place = matmul + 1; tensor && place < layer.graph->n_nodes; ++place) {
        const ggml_tensor* node = layer.graph->nodes[place];
        const bool follows =
            place - matmul >= kFarthestHoist || any_source(node, [&](auto* s) { return results.count(s); });
        if (follows && place - matmul < kFarthestHoist) results.insert(node);
        if (follows && !ggml_op_is_empty(node->op) &&
            any_source(node, [&](auto* s) { return root_of(s) == root_of(tensor); }))
            return true;
    }
    return false;
}

}  // namespace

ggml_tensor* RoutedLayer::tensor(Tap tap) const {
    ggml_tensor* const given = without_reshapes(first()->src[1]);
    if (tap == Tap::ExpertsInput || tap == Tap::ExpertsResidual)
        return tap == Tap::ExpertsInput ? given : Norm(given).residual;
    const ggml_tensor* const logits = Choice(first()->src[2]).logits;
    if (!logits || tap == Tap::None) return nullptr;
    return tap == Tap::RouterInput ? without_reshapes(logits->src[1]) : Norm(logits->src[1]).residual;
}

FoundRouter find_router(const RoutedLayer& layer, const llama_model& model, int block, bool fuses) {
    const Choice choice(layer.first()->src[2]);
    const ggml_tensor* const table = layer.first()->src[2]->src[0];
    FoundRouter found;
    RouterNames& names = found.names;
    if (is_weight(table)) {  // its input still serves the later layers
        names.norm = name_of(Norm(layer.tensor(Tap::ExpertsInput)).weights);
        return {Tap::ExpertsInput, names};
    }
    if (!choice.logits || choice.logits->src[0]->ne[1] != layer.first()->src[0]->ne[2]) return {};

    const Norm norm(choice.logits->src[1]);
    names.weights = name_of(choice.logits->src[0]);
    names.norm = name_of(norm.weights);
    names.bias = name_of(choice.bias);
    names.selection_bias = name_of(choice.selection_bias);
    names.gating = choice.gating;
    names.groups = choice.grouped ? int(model.hparams.n_expert_groups) : 0;
    names.groups_used = choice.grouped ? int(model.hparams.n_group_used) : 0;
    names.epsilon = model.hparams.f_norm_rms_eps;
    names.normed_twice = norm.repeated;

    const llama_layer& own = model.layers[block];
    const auto fits = [&](const ggml_tensor* tensor) {
        return tensor && tensor->ne[0] == choice.logits->src[0]->ne[0] && (!fuses || outlives(layer, tensor));
    };
    if (model.arch == LLM_ARCH_QWEN4EXP && norm.weights == own.hc_ffn_norm) {
        names.mixer_down = name_of(own.hc_ffn_down_inject ? own.hc_ffn_down_inject : own.hc_ffn_down);
        names.mixer_up = name_of(own.hc_ffn_up);
        found.tap = Tap::RouterResidual;
    } else if (layer.tensor(Tap::RouterInput) == layer.tensor(Tap::ExpertsInput)) {
        found.tap = Tap::ExpertsInput;
    } else {
        for (const Tap tap : {Tap::ExpertsResidual, Tap::RouterInput, Tap::RouterResidual})
            found.tap = fits(layer.tensor(tap)) ? tap : found.tap;
    }
    names.tapped = found.tap != Tap::ExpertsInput;
    names.unnormed = found.tap == Tap::RouterResidual || found.tap == Tap::ExpertsResidual;
    return found;
}

}  // namespace moe
