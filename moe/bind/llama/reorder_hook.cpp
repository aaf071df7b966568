// Upstream runs a layer's shared experts after its routed ones. Moved before the routed `down`, they fill the time in
// which its reads land.
#include <algorithm>
#include <cstring>
#include <unordered_set>

#include "bind/ggml/pass/outline.h"
#include "bind/llama/hooks.h"
#include "bind/llama/model_stream.h"
#include "llama-graph.h"
#include "llama-model.h"

namespace moe::hook {
namespace {

using Nodes = std::unordered_set<const ggml_tensor*>;

bool is_streamed_matmul(const ggml_tensor* node) {
    return ggml_expert_stream_of(node->src[0]) != nullptr;
}

bool writes_in_place(const ggml_tensor* node) {
    return node->view_src && node->op != GGML_OP_RESHAPE && node->op != GGML_OP_VIEW;
}

// `first` is the down matmul, and `last` the next layer's first streamed one.
void hoist(ggml_tensor** first, ggml_tensor** last) {
    Nodes early, late = {*first};
    const auto is_shared = [&](const ggml_tensor* source) {
        return early.count(source) || (source->op == GGML_OP_NONE && strstr(source->name, "_shexp."));
    };
    for (ggml_tensor** node = first + 1; node != last; ++node) {
        const bool ready = !any_source(*node, [&](const ggml_tensor* source) { return late.count(source); });
        (ready && !writes_in_place(*node) && any_source(*node, is_shared) ? early : late).insert(*node);
    }
    std::stable_partition(first, last, [&](const ggml_tensor* node) { return early.count(node); });
}

void run_shared_experts_early(const llama_model& model, ggml_cgraph* graph) {
    // Where a back end fuses nodes, another order could round differently.
    if (!model.moe_stream || !model.moe_stream->options.settings.overlap || model.moe_stream->fuses) return;
    if (std::none_of(model.layers.begin(), model.layers.end(), [](const llama_layer& l) { return l.ffn_down_shexp; }))
        return;
    ggml_tensor **const begin = ggml_graph_nodes(graph), **const end = begin + ggml_graph_n_nodes(graph);
    for (ggml_tensor **matmul = std::find_if(begin, end, is_streamed_matmul), **next; matmul != end; matmul = next) {
        next = std::find_if(matmul + 1, end, is_streamed_matmul);
        const ggml_expert_stream* stream = ggml_expert_stream_of((*matmul)->src[0]);
        if (stream->part + 1 == stream->parts) hoist(matmul, next);
    }
}

}  // namespace

void graph_built(const llm_graph_context& built) {
    const llama_model& model = built.model;
    ggml_cgraph* const graph = built.res->get_gf();
    const ggml_tensor* const embeddings = built.cparams.embeddings ? built.res->get_embd() : nullptr;
    if (embeddings && built.pooling_type != LLAMA_POOLING_TYPE_RANK && embeddings->ne[0] < model.hparams.n_embd_out())
        throw Error("llama.cpp cannot give embeddings of this architecture: leave out --embeddings");
    if (model.moe_stream && model.moe_stream->table) model.moe_stream->table->replace_lookups(graph);
    tap_routers(model, graph);
    run_shared_experts_early(model, graph);
}

}  // namespace moe::hook
