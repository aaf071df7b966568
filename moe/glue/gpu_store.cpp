#include "glue/gpu_store.h"

#include <algorithm>
#include <utility>

#include "backend/expert_stream.h"

namespace moe {

void Transfers::prepare(bool staging) {
    if (!backend_) backend_.reset(ggml_backend_dev_init(device_, nullptr));
    if (!backend_) throw Error(format("cannot open %s for uploads", ggml_backend_dev_name(device_)));
    if (!staging || staging_) return;
    staging_ = allocate_pinned(kSegments * kSegmentBytes);
    for (auto& event : sent_) event.reset(ggml_backend_event_new(device_));
}

uint8_t* Transfers::allocate_pinned(uint64_t bytes) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_host_buffer_type(device_);
    const auto& buffer = pinned_.emplace_back(ggml_backend_buft_alloc_buffer(type, bytes));
    if (!buffer || ggml_backend_buffer_get_type(buffer.get()) != type) {  // upstream falls back to pageable memory
        throw Error(format("%s cannot pin another %s of RAM: lower ONEBIT_MOE_RAM", ggml_backend_dev_name(device_),
                           format_size(bytes).c_str()));
    }
    return static_cast<uint8_t*>(ggml_backend_buffer_get_base(buffer.get()));
}

void Transfers::stage(ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size) {
    const std::lock_guard lock(mutex_);
    pending_ = staged_ = true;
    for (size_t done = 0; done < size;) {
        if (filled_ == kSegmentBytes) {
            ggml_backend_event_record(sent_[segment_].get(), backend_.get());
            in_flight_[segment_] = true;
            segment_ = (segment_ + 1) % kSegments;
            if (std::exchange(in_flight_[segment_], false)) ggml_backend_event_synchronize(sent_[segment_].get());
            filled_ = 0;
        }
        const size_t piece = std::min(size - done, kSegmentBytes - filled_);
        uint8_t* staged = staging_ + segment_ * kSegmentBytes + filled_;
        memcpy(staged, data + done, piece);
        ggml_backend_tensor_set_async(backend_.get(), tensor, staged, offset + done, piece);
        filled_ += piece;
        done += piece;
    }
}

void Transfers::upload(ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size) {
    const std::lock_guard lock(mutex_);
    pending_ = true;
    ggml_backend_tensor_set_async(backend_.get(), tensor, data, offset, size);
}

void Transfers::download(const ggml_tensor* tensor, uint64_t offset, uint8_t* data, size_t size) {
    if (staged_) flush();  // uploads may use another queue, and could still be on their way to this slot
    const std::lock_guard lock(mutex_);
    pending_ = true;
    ggml_backend_tensor_get_async(backend_.get(), tensor, data, offset, size);
}

void Transfers::flush() {
    if (!pending_) return;
    const std::lock_guard lock(mutex_);
    for (int i = 0; i < kSegments; ++i) {
        if (std::exchange(in_flight_[i], false)) ggml_backend_event_synchronize(sent_[i].get());
    }
    ggml_backend_synchronize(backend_.get());
    filled_ = 0;
    pending_ = staged_ = false;
}

GpuStore::GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers, bool force_staging)
    : transfers_(std::move(transfers)), context_(ggml_init({kMaxParts * ggml_tensor_overhead(), nullptr, true})) {
    ggml_backend_dev_t device = transfers_->device();
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
    const auto mapped_data = reinterpret_cast<ggml_backend_mapped_data_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), GGML_BACKEND_MAPPED_DATA));
    const auto& parts = index.layers[bank.layers[0]].parts;
    for (size_t i = 0; i < parts.size(); ++i) {
        const TensorEntry& like = parts[i].tensor;
        tensors_[i] =
            ggml_new_tensor_3d(context_.get(), ggml_type(like.type), like.shape[0], like.shape[1], bank.slots);
        ggml_format_name(tensors_[i], "slots like %s", like.name.c_str());
        const auto& buffer = buffers_.emplace_back(
            ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, tensors_[i])));
        if (!buffer)
            throw Error(format("%s has no room for the slots: lower ONEBIT_MOE_SLOTS, or use auto",
                               ggml_backend_dev_name(device)));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_backend_tensor_alloc(buffer.get(), tensors_[i], ggml_backend_buffer_get_base(buffer.get()));
        if (!force_staging) mapped_[i] = static_cast<uint8_t*>(mapped_data(tensors_[i]));
        if (!mapped_[i]) transfers_->prepare(true);
    }
}

void GpuStore::write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) {
    const uint64_t offset = slot * tensors_[part]->nb[2] + at;
    if (!mapped_[part]) return transfers_->stage(tensors_[part], offset, data, size);
    memcpy(mapped_[part] + offset, data, size);
}

void GpuStore::download(int slot, int part, uint8_t* into) {
    transfers_->download(tensors_[part], slot * tensors_[part]->nb[2], into, tensors_[part]->nb[2]);
}

void GpuStore::upload(int slot, int part, const uint8_t* from) {
    transfers_->upload(tensors_[part], slot * tensors_[part]->nb[2], from, tensors_[part]->nb[2]);
}

uint8_t* GpuStore::allocate_tier(uint64_t bytes) {
    transfers_->prepare(false);
    return transfers_->allocate_pinned(bytes);
}

}  // namespace moe
