// Reads a layer's router off a graph, so that no architecture needs code of its own.
#pragma once

#include <optional>
#include <vector>

#include "engine/predict/router_names.h"
#include "ggml.h"

struct llama_model;

namespace moe {

// The tensor that the predictor gets a copy of.
enum class Tap {
    None,
    ExpertsInput,
    RouterInput,      // where the experts get a latent, weighted or otherwise scaled one
    RouterResidual,   // what that was normed from
    ExpertsResidual,  // for a router that runs before its layer's attention
};

// A layer's matmuls by gate and up.
struct RoutedLayer {
    ggml_cgraph* graph;
    std::vector<int> matmuls;  // their places

    ggml_tensor* first() const { return ggml_graph_node(graph, matmuls[0]); }
    // Null if this graph has no such tensor.
    ggml_tensor* tensor(Tap tap) const;
};

struct FoundRouter {
    Tap tap = Tap::None;
    RouterNames names;  // without weights if the layer routes by token id
};
// If a back end `fuses`, it takes only a tensor that the graph keeps that long anyway.
FoundRouter find_router(const RoutedLayer& layer, const llama_model& model, int block, bool fuses);

}  // namespace moe
