// A graph that is built several times and run a range at a time: where it may be cut, and what it keeps meanwhile.
#pragma once

#include <functional>
#include <map>
#include <unordered_set>
#include <vector>

#include "ggml-backend.h"

namespace moe {

inline const ggml_tensor* root_of(const ggml_tensor* tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

// By block, the first matmul on its routed experts, unless state that outlives the graph is used on both sides of it.
// Then another graph could not safely run in between, and the cut is null.
std::map<int, const ggml_tensor*> find_cuts(ggml_backend_sched_t scheduler);

uint64_t live_bytes(ggml_backend_sched_t scheduler, const ggml_tensor* cut);
// The roots of what the nodes [from, to) write. Null is the graph's start or end.
std::unordered_set<const ggml_tensor*> written_between(ggml_backend_sched_t scheduler, const ggml_tensor* from,
                                                       const ggml_tensor* to);

class PausedGraph {
public:
    // Where tensors can wait without coming to this machine. It may be empty.
    struct Shelf {
        std::function<bool(const ggml_tensor*)> takes;
        std::function<void(const ggml_tensor*, size_t place, bool back)> move;
    };

    // Call each time that it has been allocated, before its inputs are set. It gets the addresses of the first time,
    // because a back end's fusions may depend on them, and the allocator's choice depends on which graph came before.
    // False if it cannot have them.
    [[nodiscard]] bool keep_addresses(ggml_backend_sched_t scheduler);
    // Goes on from the cut where it stopped, or null, to the next, or null. `compute` runs the graph and waits for it.
    ggml_status run(ggml_backend_sched_t scheduler, const ggml_tensor* from, const ggml_tensor* to,
                    std::function<ggml_status()> compute, const Shelf& shelf);

private:
    struct Address {
        const void* buffer;  // only to tell them apart: it may have been freed
        size_t offset;
    };

    void move(const std::vector<ggml_tensor*>& live, const Shelf& shelf, bool back);

    std::vector<Address> addresses_;
    std::vector<uint8_t> kept_;
    uint64_t live_bytes_ = 0;  // with those on the shelf
};

}  // namespace moe
