// Tells the predictor where a model's routers lie. They are read from the file when first needed: a copy on a GPU, or a
// repacked one, is not to be had in the middle of a graph.
#pragma once

#include "bind/ggml/streamed_weights.h"
#include "bind/llama/hooks.h"
#include "engine/predict/router_names.h"

namespace moe {

// The MUL(RMS_NORM(x), weights) that a router's input comes from, through any reshaping and mixing.
const ggml_tensor* find_norm(const ggml_tensor* node);

// Nothing if the block has no router of the usual kind.
std::optional<RouterNames> name_router(const ModelFiles& files, const llama_model& model, int block, int experts,
                                       const hook::Routing& routing);
// `files` must outlive `weights`.
void describe_router(StreamedWeights& weights, const ModelFiles& files, int layer, const RouterNames& names);
// Those of the layers that route by token id.
void describe_tables(StreamedWeights& weights, const ModelFiles& files);

}  // namespace moe
