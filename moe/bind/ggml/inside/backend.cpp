// Upstream's ggml-backend.cpp, and include/graph_range.h, which needs the scheduler's private types.
#include <deque>
#include <ggml-backend.cpp>
#include <memory>
#include <utility>

#include "bind/ggml/inside/alloc.h"
#include "bind/upstream_size.h"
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

// Weights and the memory's state outlive a graph.
bool lasts(const ggml_tensor* tensor) {
    return tensor->op == GGML_OP_NONE && !tensor->view_src && tensor->buffer &&
           tensor->buffer->usage != GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

// They are replaced only to grow.
std::vector<size_t> buffer_sizes(ggml_backend_sched_t sched) {
    std::vector<size_t> sizes;
    for (int i = 0; i < sched->n_backends; ++i) sizes.push_back(ggml_gallocr_get_buffer_size(sched->galloc, i));
    return sizes;
}

}  // namespace

// How many events it has is an option of the build.
MOE_ASSERT_SIZE(ggml_backend_sched, 992 + sizeof(ggml_backend_sched::events),
                "ggml_backend_sched_swap() and ggml_backend_sched_apart() must cover all that belongs to one graph");
MOE_ASSERT_SIZE(ggml_backend_sched_split, 128, "a snapshot must clone all that it points to");

struct ggml_sched_snapshot {
    explicit ggml_sched_snapshot(ggml_backend_sched_t sched);
    ~ggml_sched_snapshot() { ggml_hash_set_free(&state.hash_set); }

    ggml_backend_sched state = {};  // only what swap() exchanges

private:
    ggml_tensor* clone(ggml_tensor* original);
    ggml_tensor** clone(ggml_tensor** list, int count);
    void index(ggml_backend_sched_t sched, const std::unordered_map<ggml_tensor*, ggml_tensor*>& clones);

    std::unordered_map<ggml_tensor*, ggml_tensor*> clones_;
    std::deque<ggml_tensor> tensors_;
    std::vector<std::vector<ggml_tensor*>> lists_;
    std::vector<ggml_backend_sched_split> splits_;
    std::vector<int32_t> use_counts_, backend_ids_;
    std::vector<ggml_tensor*> copies_;
    std::unique_ptr<bool[]> requires_copy_;
};

ggml_sched_snapshot::ggml_sched_snapshot(ggml_backend_sched_t sched)
    : splits_(sched->splits, sched->splits + sched->n_splits) {
    clones_.reserve(2 * sched->graph.n_nodes);
    state.graph.size = state.graph.n_nodes = sched->graph.n_nodes;
    state.graph.nodes = clone(sched->graph.nodes, sched->graph.n_nodes);  // in order, so the recursion stays shallow
    for (ggml_backend_sched_split& split : splits_) {
        split.inputs = clone(split.inputs, split.n_inputs);
        split.graph.nodes = clone(split.graph.nodes, split.graph.n_nodes);
    }
    index(sched, std::exchange(clones_, {}));
    state.splits = splits_.data();
    state.n_splits = sched->n_splits;
    state.cur_copy = sched->cur_copy;
}

ggml_tensor* ggml_sched_snapshot::clone(ggml_tensor* original) {
    if (!original) return nullptr;
    const auto [found, is_new] = clones_.try_emplace(original, original);
    if (!is_new || lasts(original)) return found->second;
    ggml_tensor& copy = *(found->second = &tensors_.emplace_back(*original));
    copy.view_src = clone(copy.view_src);
    for (ggml_tensor*& source : copy.src) source = clone(source);
    return &copy;
}

ggml_tensor** ggml_sched_snapshot::clone(ggml_tensor** list, int count) {
    std::vector<ggml_tensor*>& copy = lists_.emplace_back(list, list + count);
    for (ggml_tensor*& tensor : copy) tensor = clone(tensor);
    return copy.data();
}

// The scheduler's tables, and the counts of uses that fusions go by, are hashed by address.
void ggml_sched_snapshot::index(ggml_backend_sched_t sched,
                                const std::unordered_map<ggml_tensor*, ggml_tensor*>& clones) {
    const size_t size = (state.hash_set = ggml_hash_set_new(2 * clones.size())).size;
    const int each = sched->n_backends * sched->n_copies;
    use_counts_.resize(size);
    backend_ids_.assign(size, -1);
    copies_.resize(size * each);
    requires_copy_ = std::make_unique<bool[]>(size);
    const auto find = [](const ggml_hash_set& set, const ggml_tensor* tensor) {
        const size_t at = ggml_hash_find(&set, tensor);
        return at != GGML_HASHSET_FULL && ggml_bitset_get(set.used, at) ? at : SIZE_MAX;
    };
    const ggml_cgraph& counted = sched->splits[0].graph;
    for (const auto& [original, copy] : clones) {
        const size_t at = ggml_hash_insert(&state.hash_set, copy), was = find(sched->hash_set, original);
        if (const size_t count = find(counted.visited_hash_set, original); count != SIZE_MAX)
            use_counts_[at] = counted.use_counts[count];
        if (was == SIZE_MAX) continue;
        backend_ids_[at] = sched->hv_tensor_backend_ids[was];
        requires_copy_[at] = sched->hv_tensor_requires_copy[was];
        for (int i = 0; i < each; ++i) {
            ggml_tensor* const made = sched->hv_tensor_copies[was * each + i];
            if (made && clones.count(made)) copies_[at * each + i] = clones.at(made);
        }
    }
    for (ggml_backend_sched_split& split : splits_) {
        split.graph.visited_hash_set = state.hash_set;
        split.graph.use_counts = use_counts_.data();
    }
    state.hv_tensor_backend_ids = backend_ids_.data();
    state.hv_tensor_copies = copies_.data();
    state.hv_tensor_requires_copy = requires_copy_.get();
}

ggml_sched_snapshot* ggml_backend_sched_snapshot(ggml_backend_sched_t sched) {
    return new ggml_sched_snapshot(sched);
}

void ggml_backend_sched_swap(ggml_backend_sched_t sched, ggml_sched_snapshot* snapshot) {
    using S = ggml_backend_sched;
    const auto swap = [&](auto... members) { (std::swap(sched->*members, snapshot->state.*members), ...); };
    swap(&S::hash_set, &S::hv_tensor_backend_ids, &S::hv_tensor_copies, &S::hv_tensor_requires_copy, &S::graph,
         &S::splits, &S::n_splits, &S::cur_copy);
}

void ggml_sched_snapshot_free(ggml_sched_snapshot* snapshot) {
    delete snapshot;
}

bool ggml_backend_sched_apart(ggml_backend_sched_t sched, void (*others)(void*), void* data) {
    const std::vector<size_t> sizes = buffer_sizes(sched);
    const ggml_placement own = ggml_gallocr_exchange_placement(sched->galloc, {});
    const std::vector nodes(sched->node_backend_ids, sched->node_backend_ids + own.node_count);
    const std::vector leaves(sched->leaf_backend_ids, sched->leaf_backend_ids + own.leaf_count);
    const bool was_allocated = sched->is_alloc;
    others(data);
    const bool stayed = buffer_sizes(sched) == sizes;
    const ggml_placement theirs = ggml_gallocr_exchange_placement(sched->galloc, stayed ? own : ggml_placement());
    for (const ggml_placement& unused : {theirs, stayed ? ggml_placement() : own})
        free(unused.nodes), free(unused.leaves);
    std::copy(nodes.begin(), nodes.end(), sched->node_backend_ids);
    std::copy(leaves.begin(), leaves.end(), sched->leaf_backend_ids);
    sched->is_alloc = was_allocated;  // a snapshot runs under this flag
    sched->is_reset = false;
    return stayed;
}

ggml_cgraph* ggml_backend_sched_order(ggml_backend_sched_t sched) {
    return &sched->graph;
}

int ggml_backend_sched_place(ggml_backend_sched_t sched, const ggml_tensor* cut) {
    const SplitPlace place = place_of(sched, cut);
    ggml_tensor** const first = sched->graph.nodes;
    // Each of a split's inputs adds two nodes before it.
    return int(std::find(first, first + sched->graph.n_nodes, cut) - first) -
           (place.node ? 0 : 2 * sched->splits[place.split].n_inputs);
}

// From the order, where each follows a view of its source, since reserving clears the scheduler's tables.
void ggml_backend_sched_each_copy(ggml_backend_sched_t sched, void (*visit)(ggml_sched_copy, void*), void* data) {
    bool has_run[GGML_SCHED_MAX_BACKENDS] = {};
    ggml_tensor** node = sched->graph.nodes;
    for (const ggml_backend_sched_split* split = sched->splits; split != sched->splits + sched->n_splits; ++split) {
        const bool opens = !std::exchange(has_run[split->backend_id], true);
        while (split->n_inputs && *node != split->graph.nodes[0]) ++node;
        for (int i = 0; i < split->n_inputs; ++i)
            visit({split->inputs[i], node[2 * (i - split->n_inputs) + 1], opens}, data);
    }
}

void ggml_backend_sched_skip_copies(ggml_backend_sched_t sched, ggml_tensor* source) {
    sched->hv_tensor_requires_copy[hash_id(source)] = false;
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
