// Tells the predictor where a model's routers lie. They are read from the file when first needed: a copy on a GPU, or a
// repacked one, is not to be had in the middle of a graph.
#pragma once

#include "bind/ggml/streamed_weights.h"
#include "engine/predict/router_names.h"

struct llama_model;

namespace moe {

// Describes the routers that this graph is the first to show, and has its matmuls bring the predictor's input along.
void tap_routers(const llama_model& model, ggml_cgraph* graph);
// `files` must outlive `weights`.
void describe_router(StreamedWeights& weights, const ModelFiles& files, int layer, const RouterNames& names);
// Those of the layers that route by token id.
void describe_tables(StreamedWeights& weights, const ModelFiles& files);

}  // namespace moe
