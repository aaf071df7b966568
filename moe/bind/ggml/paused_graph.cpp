#include "bind/ggml/paused_graph.h"

#include <algorithm>
#include <unordered_map>

#include "engine/io/index.h"
#include "ggml-impl.h"
#include "include/graph_range.h"

namespace moe {
namespace {

using Tensors = std::vector<ggml_tensor*>;

bool is_transient(const ggml_tensor* tensor) {
    return tensor->buffer && ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_COMPUTE;
}

Tensors nodes_of(ggml_backend_sched_t scheduler) {
    ggml_cgraph* order = ggml_backend_sched_order(scheduler);
    return {ggml_graph_nodes(order), ggml_graph_nodes(order) + ggml_graph_n_nodes(order)};
}

Tensors live_at(ggml_backend_sched_t scheduler, const ggml_tensor* cut) {
    Tensors live;
    const auto add = [](ggml_tensor* tensor, void* list) { static_cast<Tensors*>(list)->push_back(tensor); };
    if (cut) ggml_backend_sched_each_live(scheduler, cut, add, &live);
    return live;
}

uint64_t bytes_of(const Tensors& tensors) {
    uint64_t bytes = 0;
    for (const ggml_tensor* tensor : tensors) bytes += ggml_nbytes(tensor);
    return bytes;
}

// Those that the allocator has placed, each once.
Tensors transients_of(ggml_backend_sched_t scheduler) {
    Tensors all;
    std::unordered_set<const ggml_tensor*> seen;
    const auto add = [&](ggml_tensor* tensor) {
        if (tensor && is_transient(tensor) && seen.insert(tensor).second) all.push_back(tensor);
    };
    for (ggml_tensor* node : nodes_of(scheduler)) {
        add(node);
        std::for_each(node->src, node->src + GGML_MAX_SRC, add);
    }
    return all;
}

// The scheduler names a weight's copy on another backend BACKEND#NAME#N.
std::optional<int> block_of(const ggml_tensor* node) {
    if (node->op != GGML_OP_MUL_MAT_ID) return {};
    const auto fields = split(node->src[0]->name, '#');
    return expert_block(std::string(fields[fields.size() > 1]));
}

}  // namespace

std::map<int, const ggml_tensor*> find_cuts(ggml_backend_sched_t scheduler) {
    struct Use {
        size_t first, last;
        bool written;
    };
    const Tensors nodes = nodes_of(scheduler);
    std::unordered_map<const ggml_tensor*, Use> state;
    for (size_t i = 0; i < nodes.size(); ++i) {
        const auto note = [&](const ggml_tensor* tensor, bool written) {
            const ggml_tensor* root = tensor ? root_of(tensor) : nullptr;
            if (!root || is_transient(root)) return;
            Use& use = state.try_emplace(root, Use{i, i, false}).first->second;
            use = {use.first, i, use.written || written};
        };
        // A view that the scheduler has added stands for a copy to another backend.
        if (ggml_op_is_empty(nodes[i]->op) && !(nodes[i]->op == GGML_OP_NONE && nodes[i]->src[0])) continue;
        note(nodes[i], !ggml_op_is_empty(nodes[i]->op));
        for (const ggml_tensor* source : nodes[i]->src) note(source, false);
    }
    std::vector<uint8_t> spanned(nodes.size());
    for (const auto& [tensor, use] : state) {
        if (use.written) std::fill(spanned.begin() + use.first + 1, spanned.begin() + use.last + 1, true);
    }
    std::map<int, const ggml_tensor*> cuts;
    for (size_t i = 0; i < nodes.size(); ++i) {
        const auto block = block_of(nodes[i]);
        if (block && (cuts.empty() || *block > cuts.rbegin()->first)) cuts[*block] = spanned[i] ? nullptr : nodes[i];
    }
    return cuts;
}

std::unordered_set<const ggml_tensor*> written_between(ggml_backend_sched_t scheduler, const ggml_tensor* from,
                                                       const ggml_tensor* to) {
    const Tensors nodes = nodes_of(scheduler);
    std::unordered_set<const ggml_tensor*> written;
    for (auto node = from ? std::find(nodes.begin(), nodes.end(), from) : nodes.begin();
         node != nodes.end() && *node != to; ++node) {
        if (!ggml_op_is_empty((*node)->op)) written.insert(root_of(*node));
    }
    return written;
}

uint64_t live_bytes(ggml_backend_sched_t scheduler, const ggml_tensor* cut) {
    return bytes_of(live_at(scheduler, cut));
}

bool PausedGraph::keep_addresses(ggml_backend_sched_t scheduler) {
    const Tensors tensors = transients_of(scheduler);
    const auto base = [](const ggml_tensor* t) {
        return static_cast<uint8_t*>(ggml_backend_buffer_get_base(t->buffer));
    };
    if (addresses_.empty()) {
        for (const ggml_tensor* t : tensors)
            addresses_.push_back({t->buffer, size_t(static_cast<uint8_t*>(t->data) - base(t))});
        return true;
    }
    // Buffers that were replaced by larger ones will do, but not ones that were divided differently.
    std::map<const void*, const void*> now, before;
    bool fits = tensors.size() == addresses_.size();
    for (size_t i = 0; fits && i < tensors.size(); ++i) {
        ggml_backend_buffer_t buffer = tensors[i]->buffer;
        fits = now.try_emplace(addresses_[i].buffer, buffer).first->second == buffer &&
               before.try_emplace(buffer, addresses_[i].buffer).first->second == addresses_[i].buffer &&
               addresses_[i].offset + ggml_nbytes(tensors[i]) <= ggml_backend_buffer_get_size(buffer);
    }
    for (size_t i = 0; fits && i < tensors.size(); ++i) tensors[i]->data = base(tensors[i]) + addresses_[i].offset;
    return fits;
}

void PausedGraph::move(const Tensors& live, const Shelf& shelf, bool back) {
    Tensors here;
    for (size_t place = 0; place < live.size(); ++place) {
        const bool shelved = shelf.takes && shelf.takes(live[place]);
        shelved ? shelf.move(live[place], place, back) : here.push_back(live[place]);
    }
    live_bytes_ = bytes_of(live);
    if (kept_.size() != bytes_of(here)) kept_ = std::vector<uint8_t>(bytes_of(here));
    uint8_t* at = kept_.data();
    for (ggml_tensor* tensor : here) {
        const size_t bytes = ggml_nbytes(tensor);
        back ? ggml_backend_tensor_set(tensor, at, 0, bytes) : ggml_backend_tensor_get(tensor, at, 0, bytes);
        at += bytes;
    }
}

ggml_status PausedGraph::run(ggml_backend_sched_t scheduler, const ggml_tensor* from, const ggml_tensor* to,
                             std::function<ggml_status()> compute, const Shelf& shelf) {
    const Tensors needed = live_at(scheduler, from);
    if (bytes_of(needed) != live_bytes_) throw Error("a micro-batch's graph changed: set ONEBIT_MOE_ONE_PASS=0");
    ggml_backend_sched_synchronize(scheduler);  // the last graph's outputs may still be on their way out
    if (from) ggml_backend_sched_copy_inputs_before(scheduler, from);
    move(needed, shelf, true);
    const auto call = [](void* function) { return (*static_cast<std::function<ggml_status()>*>(function))(); };
    const ggml_status status = ggml_backend_sched_with_range(scheduler, from, to, call, &compute);
    move(live_at(scheduler, to), shelf, false);
    return status;
}

}  // namespace moe
