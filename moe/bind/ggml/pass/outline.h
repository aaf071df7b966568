// Where an allocated graph may be cut, and what is needed on both sides of each cut.
#pragma once

#include <algorithm>
#include <functional>
#include <map>
#include <unordered_set>
#include <vector>

#include "ggml-backend.h"

namespace moe {

inline const ggml_tensor* root_of(const ggml_tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

template <class Predicate>
bool any_source(const ggml_tensor* node, Predicate matches) {
    return std::any_of(node->src, node->src + GGML_MAX_SRC, [&](const ggml_tensor* s) { return s && matches(s); });
}

// The allocator has placed it.
bool is_transient(const ggml_tensor* tensor);
uint64_t bytes_of(const std::vector<ggml_tensor*>& tensors, const std::function<bool(const ggml_tensor*)>& counts = {});
std::vector<ggml_tensor*> nodes_of(ggml_backend_sched_t scheduler);
// The roots of what the nodes [from, to) write. Null is the graph's start or end.
std::unordered_set<const ggml_tensor*> written_between(ggml_backend_sched_t scheduler, const ggml_tensor* from,
                                                       const ggml_tensor* to);

class Outline {
public:
    // State of which a graph only fills cells that earlier ones do not look at, so it may be used on both sides of a
    // cut.
    using Appended = std::unordered_set<const ggml_tensor*>;
    // Before a block's routed experts. Without a node, it is the graph's start or end.
    struct Cut {
        const ggml_tensor* node = nullptr;
        int place = 0;
        bool is_routed = false;  // the node is their first matmul, and does not precede an update of state around them
        // Where a back end has moved the start of that update before the cut: its nodes, which belong after it, the
        // other nodes from the first of those to the cut, and that first one's place.
        std::vector<ggml_tensor*> hoisted = {}, overtaken = {};
        int hoisted_from = 0;
    };
    // An input of the graph's, or the scheduler's copy of one.
    struct Holder {
        ggml_tensor* tensor;
        int made;  // the place, or -1 for the input itself
        bool opens;
        std::vector<int> uses;

        bool is_used(int from, int to) const;
    };
    // The input, and then its copies.
    using Input = std::vector<Holder>;

    Outline() = default;
    // Of a graph that is allocated, or has just been reserved.
    Outline(ggml_backend_sched_t scheduler, const Appended& appended);

    // By block. One has no node if it shares other state with the block before, since another graph could not safely
    // run in between.
    const std::map<int, Cut>& cuts() const { return cuts_; }
    Cut end() const { return {nullptr, places_}; }
    // Made before the cut and needed after it, other than the inputs.
    std::vector<ggml_tensor*> live_at(const Cut& cut) const;
    // The most that is live at any cut, of the tensors that count.
    uint64_t live_bytes(const std::function<bool(const ggml_tensor*)>& counts = {}) const;
    // Those that are used after the first cut.
    const std::vector<Input>& inputs() const { return inputs_; }
    // The tensor that has the ids of the cut's matmul, as the graph stands at the cut.
    const ggml_tensor* ids_at(const Cut& cut) const;

private:
    struct Life {
        ggml_tensor* tensor;
        int made, last;
    };

    int places_ = 0;
    std::map<int, Cut> cuts_;
    std::vector<Life> lives_;  // that cross a cut
    std::vector<Input> inputs_;
    std::map<const ggml_tensor*, const ggml_tensor*> copied_ids_;  // at a cut, with their sources
};

}  // namespace moe
