#include "bind/ggml/pass/slot_shelf.h"

namespace moe {

SlotShelf::SlotShelf(StreamedWeights& weights, ggml_backend_t backend, uint64_t bytes)
    : streamer_(*weights.streamer()), backend_(backend) {
    const auto& devices = weights.devices();
    const auto device = std::find(devices.begin(), devices.end(), ggml_backend_get_device(backend));
    borrowed_ = streamer_.borrow_slots(int(device - devices.begin()), bytes);
    for (int bank = 0; bank < int(borrowed_.size()); ++bank) {
        for (int part = 0; part < kMaxParts && borrowed_[bank]; ++part) {
            const ggml_tensor* const slots = weights.bank_tensor(bank, part);
            if (!slots) continue;
            extents_.push_back(bytes_at(slots->buffer, slots->data, borrowed_[bank] * slots->nb[2]));
            room_ += ggml_nbytes(&extents_.back());
        }
    }
}

SlotShelf::~SlotShelf() {
    ggml_backend_synchronize(backend_);
    if (!extents_.empty() && traits_of(ggml_backend_get_device(backend_)).reads_past_weights) {
        for (ggml_tensor& extent : extents_) ggml_backend_tensor_memset(&extent, 0, 0, ggml_nbytes(&extent));
    }
    streamer_.return_slots(borrowed_);
}

bool SlotShelf::suits(ggml_backend_t backend, const ggml_tensor* tensor) {
    return ggml_backend_buffer_get_type(tensor->buffer) == ggml_backend_get_default_buffer_type(backend);
}

PausedGraph::Shelf SlotShelf::take(const PausedGraph& graph) {
    const auto takes = [this](const ggml_tensor* tensor) { return suits(backend_, tensor); };
    const uint64_t bytes = room_ ? graph.live_bytes(takes) : 0;
    if (bytes == 0 || taken_ + bytes > room_) return {};
    return {takes,
            [this, start = std::exchange(taken_, taken_ + bytes)](const ggml_tensor* tensor, size_t, uint64_t offset,
                                                                  bool back) { copy(tensor, start + offset, back); }};
}

void SlotShelf::copy(const ggml_tensor* tensor, uint64_t at, bool back) const {
    uint64_t done = 0;
    for (const ggml_tensor& extent : extents_) {
        const uint64_t bytes = std::min(ggml_nbytes(tensor) - done, minus(ggml_nbytes(&extent), at));
        if (bytes) {
            ggml_tensor kept = bytes_at(extent.buffer, static_cast<uint8_t*>(extent.data) + at, bytes);
            ggml_tensor live = bytes_at(tensor->buffer, static_cast<uint8_t*>(tensor->data) + done, bytes);
            ggml_backend_tensor_copy_async(backend_, backend_, back ? &kept : &live, back ? &live : &kept);
        }
        done += bytes;
        at = minus(at, ggml_nbytes(&extent));
    }
    streamer_.stats().shelved_bytes += done;
}

}  // namespace moe
