// Slots of a GPU in which a pass keeps what is live between its stages, so that it need not cross the bus.
#pragma once

#include "bind/ggml/pass/paused_graph.h"
#include "bind/ggml/streamed_weights.h"

namespace moe {

class SlotShelf {
public:
    // Borrows up to that many bytes on the backend's device. Neither this nor its end may come within a batch.
    SlotShelf(StreamedWeights& weights, ggml_backend_t backend, uint64_t bytes);
    ~SlotShelf();

    static bool suits(ggml_backend_t backend, const ggml_tensor* tensor);
    uint64_t room() const { return room_; }
    // Sets room aside for one graph. It is empty if too little is left.
    PausedGraph::Shelf take(const PausedGraph& graph);

private:
    void copy(const ggml_tensor* tensor, uint64_t at, bool back) const;

    Streamer& streamer_;
    ggml_backend_t const backend_;
    std::vector<int> borrowed_;
    std::vector<ggml_tensor> extents_;  // as if end to end
    uint64_t room_ = 0, taken_ = 0;
};

}  // namespace moe
