// Upstream's ggml-backend.cpp, and include/graph_range.h, which needs the scheduler's private types.
#include <ggml-backend.cpp>
#include <memory>
#include <unordered_set>

#include "include/graph_range.h"

namespace {

struct SplitPlace {
    int split, node;
};

SplitPlace place_of(ggml_backend_sched_t sched, const ggml_tensor* cut) {
    for (int split = 0; split < sched->n_splits; ++split) {
        const ggml_cgraph& graph = sched->splits[split].graph;
        const auto node = int(std::find(graph.nodes, graph.nodes + graph.n_nodes, cut) - graph.nodes);
        if (node < graph.n_nodes) return {split, node};
    }
    GGML_ABORT("%s is not in the graph", cut->name);
}

// A split's inputs are copied as it starts, so those of one that starts at the cut come after it.
template <class Visit>
void each_input_before(ggml_backend_sched_t sched, SplitPlace cut, Visit visit) {
    for (int i = 0; i < cut.split + (cut.node > 0); ++i) {
        const ggml_backend_sched_split& split = sched->splits[i];
        for (ggml_tensor** input = split.inputs; input != split.inputs + split.n_inputs; ++input) {
            if (*input && ((*input)->flags & GGML_TENSOR_FLAG_INPUT))
                visit(*input, tensor_copy(*input, split.backend_id, sched->cur_copy));
        }
    }
}

}  // namespace

ggml_cgraph* ggml_backend_sched_order(ggml_backend_sched_t sched) {
    return &sched->graph;
}

void ggml_backend_sched_each_live(ggml_backend_sched_t sched, const ggml_tensor* cut,
                                  void (*visit)(ggml_tensor*, void*), void* data) {
    const SplitPlace place = place_of(sched, cut);
    ggml_tensor **const first = sched->graph.nodes, **const end = first + sched->graph.n_nodes;
    // Each of a split's inputs adds two nodes before it.
    ggml_tensor** const after = std::find(first, end, cut) - (place.node ? 0 : 2 * sched->splits[place.split].n_inputs);
    const auto root = [](ggml_tensor* tensor) { return tensor->view_src ? tensor->view_src : tensor; };

    std::unordered_set<const ggml_tensor*> needed;
    for (ggml_tensor** node = after; node != end; ++node) {
        needed.insert(root(*node));
        for (ggml_tensor* source : (*node)->src) {
            if (source) needed.insert(root(source));
        }
    }
    for (ggml_tensor** node = first; node != after; ++node) {
        if ((*node)->flags & GGML_TENSOR_FLAG_OUTPUT) needed.insert(root(*node));
    }
    each_input_before(sched, place, [&](ggml_tensor*, ggml_tensor* copy) { needed.erase(copy); });
    for (ggml_tensor** node = first; node != after; ++node) {
        ggml_tensor* const made = root(*node);
        const bool writes = made == *node || !ggml_op_is_empty((*node)->op);
        const bool transient = made->buffer && made->buffer->usage == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
        if (writes && transient && needed.erase(made)) visit(made, data);
    }
}

void ggml_backend_sched_copy_inputs_before(ggml_backend_sched_t sched, const ggml_tensor* cut) {
    each_input_before(sched, place_of(sched, cut), ggml_backend_tensor_copy);
}

ggml_status ggml_backend_sched_with_range(ggml_backend_sched_t sched, const ggml_tensor* from, const ggml_tensor* to,
                                          ggml_status (*compute)(void*), void* data) {
    const SplitPlace start = from ? place_of(sched, from) : SplitPlace{0, 0};
    const SplitPlace end = to ? place_of(sched, to) : SplitPlace{sched->n_splits, 0};
    std::vector<ggml_backend_sched_split> part(sched->splits + start.split, sched->splits + end.split + (end.node > 0));
    if (end.node > 0) part.back().graph = ggml_graph_view(&part.back().graph, 0, end.node);
    if (start.node > 0) {
        part[0].graph = ggml_graph_view(&part[0].graph, start.node, part[0].graph.n_nodes);
        part[0].n_inputs = 0;
    }
    for (ggml_backend_sched_split& split : part) split.graph.uid = 0;  // a worker would remember its addresses
    const auto restore = [splits = sched->splits, count = sched->n_splits](ggml_backend_sched_t whole) {
        whole->splits = splits;
        whole->n_splits = count;
    };
    const std::unique_ptr<ggml_backend_sched, decltype(restore)> narrowed(sched, restore);
    sched->splits = part.data();
    sched->n_splits = int(part.size());
    return compute(data);
}
