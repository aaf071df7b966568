// Tells the predictor where a model's routers lie. They are read from the file when first needed: a copy on a GPU, or a
// repacked one, is not to be had in the middle of a graph.
#pragma once

#include "llama/hooks.h"
#include "llama/model_stream.h"

namespace moe {

// The MUL(RMS_NORM(x), weights) that a router's input comes from, through any reshaping and mixing.
const ggml_tensor* find_norm(const ggml_tensor* node);

void describe_router(ModelStream& stream, const llama_model& model, int layer, const hook::Routing& routing);
// Those of the layers that route by token id.
void describe_tables(ModelStream& stream);

}  // namespace moe
