// Slots of a GPU in which a pass keeps what is live between its stages, so that it need not cross the bus. Where they
// are too few, some serve as *trays*, by way of which the rest goes to RAM and back while other micro-batches compute.
#pragma once

#include "bind/ggml/pass/paused_graph.h"
#include "bind/ggml/streamed_weights.h"
#include "engine/plan/speed.h"

namespace moe {

class SlotShelf {
public:
    // Borrows up to `all` bytes on the backend's device, for graphs of at most `each`. Neither this nor its end may
    // come within a batch.
    SlotShelf(StreamedWeights& weights, ggml_backend_t backend, uint64_t each, uint64_t all);
    ~SlotShelf();

    static bool suits(ggml_backend_t backend, const ggml_tensor* tensor);
    // That stay on the GPU.
    uint64_t room() const { return room_ - kTrays * tray_bytes_; }
    // For each graph, in the order in which they run. It is empty if there is no room.
    PausedGraph::Shelf take(const PausedGraph& graph);

private:
    struct Extent {
        const ggml_tensor* slots;
        uint64_t bytes;
    };
    // A graph's tensors that wait in RAM.
    struct Parcel {
        uint8_t* ram;
        uint64_t bytes = 0;  // that it holds, or is being filled with
        int tray = -1;       // that they are on their way up to
        Bus::Ticket arrival = 0;
    };

    // Calls `action(slots, offset, bytes, done)` for the pieces of a range, as if the extents lay end to end.
    template <class Action>
    void each_piece(uint64_t at, uint64_t bytes, Action action) const;
    void copy(const ggml_tensor* tensor, uint64_t at, bool back) const;
    PausedGraph::Shelf by_way_of_trays(uint64_t bytes);
    uint64_t start_of(int tray) const { return room() + tray * tray_bytes_; }
    Bus::Ticket carry(const Parcel& parcel, int tray, bool up);
    void send_up(Parcel& parcel);
    void fetch(size_t number);
    void put_away(Parcel& parcel);

    Streamer& streamer_;
    ggml_backend_t const backend_;
    Transfers* const transfers_;
    std::vector<int> borrowed_;
    std::vector<Extent> extents_;
    uint64_t room_ = 0, taken_ = 0, tray_bytes_ = 0;

    std::vector<Parcel> parcels_;
    int tray_in_ = 0, tray_out_ = 2;  // of the graph that runs
    Bus::Ticket departures_[kTrays] = {};
};

}  // namespace moe
