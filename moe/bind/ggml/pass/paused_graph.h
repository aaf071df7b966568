// A graph that is run a range at a time, while others use its scheduler in between.
#pragma once

#include <functional>
#include <memory>
#include <set>

#include "bind/ggml/pass/kept_input.h"
#include "bind/ggml/pass/outline.h"
#include "include/graph_range.h"

namespace moe {

class PausedGraph {
public:
    // Where tensors can wait without coming to this machine's RAM. It may be empty.
    struct Shelf {
        std::function<bool(const ggml_tensor*)> takes;
        // By its place among those that are live, and the bytes of the earlier ones that it takes.
        std::function<void(const ggml_tensor*, size_t place, uint64_t offset, bool back)> move;
        // Before the first comes back, and once the last has arrived. Either may be empty.
        std::function<void()> fetch = {}, put_away = {};
    };
    // Compute buffers. One may have been freed, so its address alone does not tell.
    using Buffers = std::set<std::tuple<const void*, const void* /* type */, const void* /* base */, size_t>>;

    PausedGraph(ggml_backend_sched_t scheduler, Keep& keep) : scheduler_(scheduler), keep_(&keep) {}

    // Call each time that it has been built and allocated, before its inputs are set. It gets the addresses of the
    // first time, because a back end's fusions may depend on them, and the allocator's choice depends on which graph
    // came before. False if it cannot have them. With `copy` it is kept, so that it need not be built again.
    [[nodiscard]] bool allocated(bool copy, const Outline::Appended& appended);
    // Call once they are set. False if they would take more than `room`, which is otherwise reduced by that.
    bool keep_inputs(uint64_t& room);
    // Whether it can run without being built, if these are the buffers now.
    bool is_kept(const Buffers& buffers) const;
    const Buffers& buffers() const { return buffers_; }
    const Outline& outline() const { return outline_; }

    // While the result lives, the scheduler has this graph.
    [[nodiscard]] std::shared_ptr<void> bring_back();
    // Goes on from the cut where it stopped to the next. `compute` starts the graph, and this waits for it.
    ggml_status run(const Outline::Cut& from, const Outline::Cut& to, std::function<ggml_status()> compute,
                    const Shelf& shelf, bool wants_route);
    // Just after that: the ids of the cut's matmul, row after row, or null if they are yet to be computed.
    const uint8_t* route() const { return has_route_ ? route_ : nullptr; }

private:
    struct Address {
        const void* buffer;  // only to tell them apart
        size_t offset;
    };

    bool keep_addresses();
    void restore_inputs(const Outline::Cut& from, const Outline::Cut& to);
    void move(const std::vector<ggml_tensor*>& live, const Shelf& shelf, bool back);
    ggml_status run_hoisted(const Outline::Cut& cut, std::function<ggml_status()>& compute);
    void fetch_route(const Outline::Cut& cut, const std::vector<ggml_tensor*>& live);

    ggml_backend_sched_t scheduler_;
    Keep* keep_;
    std::vector<Address> addresses_;
    Buffers buffers_;
    std::shared_ptr<ggml_sched_snapshot> snapshot_;
    Outline outline_;                // of the snapshot, if there is one
    std::vector<KeptInput> inputs_;  // the outline's
    bool has_inputs_ = false;
    bool has_route_ = false;
    uint8_t *kept_ = nullptr, *route_ = nullptr;
    uint64_t room_ = 0, route_room_ = 0, live_bytes_ = 0;
};

}  // namespace moe
