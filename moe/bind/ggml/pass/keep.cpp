#include "bind/ggml/pass/keep.h"

#include <algorithm>

#include "bind/ggml/devices.h"
#include "engine/plan/plan.h"

namespace moe {
namespace {

constexpr size_t kAlignment = 256;
constexpr uint64_t kPieces = 16;

}  // namespace

void Keep::begin(ggml_backend_sched_t scheduler, uint64_t most_bytes, Stats& stats) {
    scheduler_ = scheduler;
    stats_ = &stats;
    piece_bytes_ = std::min(most_bytes / kPieces, 64 * MiB);
    for (Piece& piece : pieces_) piece.taken = 0;
    if (type_) return;
    ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(scheduler, 0));
    type_ = ggml_backend_dev_host_buffer_type(device);
    if (!type_ || traits_of(device).pinnable_bytes < most_bytes) type_ = ggml_backend_cpu_buffer_type();
}

void Keep::end() {
    const auto is_large = [](const Piece& piece) {
        return ggml_backend_buffer_get_size(piece.buffer.get()) > kKeptAlways;
    };
    pieces_.resize(is_pinned() && !pieces_.empty() && !is_large(pieces_[0]));
}

uint8_t* Keep::take(size_t bytes) {
    bytes = round_up(bytes + 1, kAlignment);
    auto piece = std::find_if(pieces_.begin(), pieces_.end(), [&](const Piece& each) {
        return each.taken + bytes <= ggml_backend_buffer_get_size(each.buffer.get());
    });
    if (piece == pieces_.end()) {
        const auto too_small = [](const Piece& each) { return each.taken == 0; };
        pieces_.erase(std::remove_if(pieces_.begin(), pieces_.end(), too_small), pieces_.end());
        // A whole number of them, since the next micro-batches will ask for as much.
        ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(type_, bytes * (piece_bytes_ / bytes + 1)));
        if (!buffer) throw Error("there is no memory for a prompt's batch: lower --batch-size");
        piece = pieces_.insert(pieces_.end(), {std::move(buffer), 0});
    }
    return static_cast<uint8_t*>(ggml_backend_buffer_get_base(piece->buffer.get())) + (piece->taken += bytes) - bytes;
}

ggml_backend_t Keep::backend_of(const ggml_tensor* tensor) const {
    if (ggml_backend_buffer_is_host(tensor->buffer)) return nullptr;
    for (int i = 0; i < ggml_backend_sched_get_n_backends(scheduler_); ++i) {
        ggml_backend_t backend = ggml_backend_sched_get_backend(scheduler_, i);
        if (ggml_backend_sched_get_buffer_type(scheduler_, backend) == ggml_backend_buffer_get_type(tensor->buffer))
            return backend;
    }
    return nullptr;
}

void Keep::count(const ggml_tensor* tensor, uint64_t bytes) const {
    if (!ggml_backend_buffer_is_host(tensor->buffer)) stats_->carried_bytes += bytes;
}

void Keep::set(ggml_tensor* tensor, const uint8_t* bytes) const {
    count(tensor, ggml_nbytes(tensor));
    ggml_backend_t backend = is_pinned() ? backend_of(tensor) : nullptr;
    if (backend && copy_by_kernel(backend, tensor->data, bytes, ggml_nbytes(tensor))) return;
    backend ? ggml_backend_tensor_set_async(backend, tensor, bytes, 0, ggml_nbytes(tensor))
            : ggml_backend_tensor_set(tensor, bytes, 0, ggml_nbytes(tensor));
}

void Keep::get_rows(const ggml_tensor* tensor, uint8_t* bytes) const {
    const size_t width = ggml_row_size(tensor->type, tensor->ne[0]), rows = tensor->ne[1];
    count(tensor, width * rows);
    ggml_backend_t backend = is_pinned() ? backend_of(tensor) : nullptr;
    if (backend && copy_by_kernel(backend, bytes, tensor->data, width, rows, tensor->nb[1])) return;
    if (backend) return ggml_backend_tensor_get_2d_async(backend, tensor, bytes, 0, width, rows, tensor->nb[1], width);
    ggml_backend_sched_synchronize(scheduler_);
    ggml_backend_tensor_get_2d(tensor, bytes, 0, width, rows, tensor->nb[1], width);
}

void Keep::get(const ggml_tensor* tensor, uint8_t* bytes) const {
    count(tensor, ggml_nbytes(tensor));
    if (ggml_backend_t backend = is_pinned() ? backend_of(tensor) : nullptr)
        return ggml_backend_tensor_get_async(backend, tensor, bytes, 0, ggml_nbytes(tensor));
    ggml_backend_sched_synchronize(scheduler_);
    ggml_backend_tensor_get(tensor, bytes, 0, ggml_nbytes(tensor));
}

ggml_backend_buffer_t Keep::scratch(ggml_backend_t backend, size_t bytes) {
    ggml_backend_buffer_ptr& buffer = scratch_[backend];
    if (buffer && ggml_backend_buffer_get_size(buffer.get()) >= bytes) return buffer.get();
    buffer.reset();
    buffer.reset(ggml_backend_alloc_buffer(backend, bytes + bytes / 2));  // a mask's first row grows with the context
    return buffer.get();
}

}  // namespace moe
