#include "bind/ggml/pass/slot_shelf.h"

namespace moe {

SlotShelf::SlotShelf(StreamedWeights& weights, ggml_backend_t backend, uint64_t each, uint64_t all)
    : streamer_(*weights.streamer()),
      backend_(backend),
      transfers_(weights.transfers(ggml_backend_get_device(backend))) {
    const auto& devices = weights.devices();
    const auto device = std::find(devices.begin(), devices.end(), ggml_backend_get_device(backend));
    borrowed_ = streamer_.borrow_slots(int(device - devices.begin()), all);
    for (int bank = 0; bank < int(borrowed_.size()); ++bank) {
        for (int part = 0; part < kMaxParts; ++part) {
            const ggml_expert_bank* const of_part = weights.bank(bank, part);
            for (int first = 0; of_part && first < borrowed_[bank]; first += of_part->each) {
                const ggml_tensor* const slots = &of_part->bindings[first / of_part->each];
                const uint64_t bytes = std::min(borrowed_[bank] - first, of_part->each) * slots->nb[2];
                room_ += extents_.emplace_back(Extent{slots, bytes}).bytes;
            }
        }
    }
    if (room_ < all && room_ >= kTrays * each) tray_bytes_ = each;
}

SlotShelf::~SlotShelf() {
    ggml_backend_synchronize(backend_);
    if (!parcels_.empty()) transfers_->drain();
    for (const Parcel& parcel : parcels_) transfers_->release(parcel.ram);
    if (room_ && traits_of(ggml_backend_get_device(backend_)).reads_past_weights) {
        for (const auto& [slots, bytes] : extents_) {
            ggml_tensor used = bytes_at(slots->buffer, slots->data, bytes);
            ggml_backend_tensor_memset(&used, 0, 0, bytes);
        }
    }
    streamer_.return_slots(borrowed_);
}

bool SlotShelf::suits(ggml_backend_t backend, const ggml_tensor* tensor) {
    return ggml_backend_buffer_get_type(tensor->buffer) == ggml_backend_get_default_buffer_type(backend);
}

PausedGraph::Shelf SlotShelf::take(const PausedGraph& graph) {
    const auto takes = [this](const ggml_tensor* tensor) { return suits(backend_, tensor); };
    const uint64_t bytes = room_ ? graph.outline().live_bytes(takes) : 0;
    if (bytes == 0) return {};
    if (taken_ + bytes > room()) return by_way_of_trays(bytes);
    const uint64_t start = std::exchange(taken_, taken_ + bytes);
    return {takes, [this, start](const ggml_tensor* tensor, size_t, uint64_t offset, bool back) {
                copy(tensor, start + offset, back);
                streamer_.stats().shelved_bytes += ggml_nbytes(tensor);
            }};
}

template <class Action>
void SlotShelf::each_piece(uint64_t at, uint64_t bytes, Action action) const {
    uint64_t done = 0;
    for (const Extent& extent : extents_) {
        const uint64_t piece = std::min(bytes - done, minus(extent.bytes, at));
        if (piece) action(extent.slots, at, piece, done);
        done += piece;
        at = minus(at, extent.bytes);
    }
}

void SlotShelf::copy(const ggml_tensor* tensor, uint64_t at, bool back) const {
    each_piece(at, ggml_nbytes(tensor), [&](const ggml_tensor* slots, uint64_t offset, uint64_t bytes, uint64_t done) {
        ggml_tensor kept = bytes_at(slots->buffer, static_cast<uint8_t*>(slots->data) + offset, bytes);
        ggml_tensor live = bytes_at(tensor->buffer, static_cast<uint8_t*>(tensor->data) + done, bytes);
        ggml_tensor *const from = back ? &kept : &live, *const to = back ? &live : &kept;
        if (!copy_by_kernel(backend_, to->data, from->data, bytes))
            ggml_backend_tensor_copy_async(backend_, backend_, from, to);
    });
}

PausedGraph::Shelf SlotShelf::by_way_of_trays(uint64_t bytes) {
    uint8_t* const ram = bytes <= tray_bytes_ ? transfers_->allocate_pinned(bytes) : nullptr;
    if (!ram) return {};
    const size_t number = parcels_.size();
    parcels_.push_back({ram});
    return {[this](const ggml_tensor* tensor) { return suits(backend_, tensor); },
            [this, number](const ggml_tensor* tensor, size_t, uint64_t offset, bool back) {
                copy(tensor, start_of(back ? tray_in_ : tray_out_) + offset, back);
                if (!back) parcels_[number].bytes = offset + ggml_nbytes(tensor);
            },
            [this, number] { fetch(number); }, [this, number] { put_away(parcels_[number]); }};
}

Bus::Ticket SlotShelf::carry(const Parcel& parcel, int tray, bool up) {
    std::vector<ggml_copy> copies;
    each_piece(start_of(tray), parcel.bytes,
               [&](const ggml_tensor* slots, uint64_t offset, uint64_t bytes, uint64_t done) {
                   copies.push_back({slots, offset, bytes, parcel.ram + done});
               });
    streamer_.stats().carried_bytes += parcel.bytes;
    return transfers_->submit(copies, up);
}

// Into the tray that the running graph does not use.
void SlotShelf::send_up(Parcel& parcel) {
    if (parcel.bytes == 0 || parcel.tray >= 0) return;
    for (Parcel& other : parcels_) other.tray = other.tray == (tray_in_ ^ 1) ? -1 : other.tray;
    parcel.arrival = carry(parcel, parcel.tray = tray_in_ ^ 1, true);
}

void SlotShelf::fetch(size_t number) {
    Parcel& own = parcels_[number];
    send_up(own);
    if (own.tray >= 0) tray_in_ = std::exchange(own.tray, -1);
    own.bytes = 0;
    send_up(parcels_[(number + 1) % parcels_.size()]);
    transfers_->wait_for_own(own.arrival);
    transfers_->wait_for_own(departures_[tray_out_ ^= 1]);
}

void SlotShelf::put_away(Parcel& parcel) {
    if (parcel.bytes) departures_[tray_out_] = carry(parcel, tray_out_, false);
}

}  // namespace moe
