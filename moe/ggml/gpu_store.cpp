#include "ggml/gpu_store.h"

#include <cstring>
#include <utility>

namespace moe {

namespace {

// Slots [first, first + count) of a bank, for the backend's own copy.
ggml_tensor slice(const ggml_tensor& bank, int64_t first, int64_t count) {
    ggml_tensor part = bank;
    part.data = static_cast<uint8_t*>(bank.data) + first * bank.nb[2];
    part.ne[2] = count;
    part.nb[3] = count * bank.nb[2];
    return part;
}

void copy_slots(const ggml_tensor& from, int64_t first, const ggml_tensor& to, int64_t place, int64_t count) {
    ggml_tensor source = slice(from, first, count), target = slice(to, place, count);
    ggml_backend_tensor_copy(&source, &target);
}

}  // namespace

GpuStore::GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers, bool force_staging)
    : transfers_(std::move(transfers)),
      force_staging_(force_staging),
      context_(ggml_init({kMaxParts * ggml_tensor_overhead(), nullptr, true})),
      buffers_(index.layers[bank.layers[0]].parts.size()) {
    for (size_t i = 0; i < buffers_.size(); ++i) {
        const TensorEntry& like = index.layers[bank.layers[0]].parts[i].tensor;
        tensors_[i] = ggml_new_tensor_3d(context_.get(), ggml_type(like.type), like.shape[0], like.shape[1], 1);
        ggml_format_name(tensors_[i], "slots like %s", like.name.c_str());
        give_memory(i, bank.slots);
    }
}

// The tensor stays the same object, which the streams point to.
void GpuStore::give_memory(size_t part, int slots) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(transfers_->device());
    ggml_tensor next = slice(*tensors_[part], 0, slots);
    next.buffer = nullptr;
    next.data = nullptr;
    ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, &next)));
    if (!buffer)
        throw Error(format("%s has no room for the slots: lower ONEBIT_MOE_SLOTS, or use auto",
                           ggml_backend_dev_name(transfers_->device())));
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_backend_tensor_alloc(buffer.get(), &next, ggml_backend_buffer_get_base(buffer.get()));
    if (buffers_[part]) copy_slots(*tensors_[part], 0, next, 0, std::min(next.ne[2], tensors_[part]->ne[2]));
    *tensors_[part] = next;
    buffers_[part] = std::move(buffer);
    mapped_[part] = transfers_->add(tensors_[part], force_staging_);
}

void GpuStore::copy(int from, int to) {
    transfers_->settle();
    for (size_t i = 0; i < buffers_.size(); ++i) copy_slots(*tensors_[i], from, *tensors_[i], to, 1);
}

void GpuStore::resize(int slots) {
    transfers_->settle();
    for (size_t i = 0; i < buffers_.size(); ++i) give_memory(i, slots);
}

void GpuStore::write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) {
    const uint64_t offset = slot * tensors_[part]->nb[2] + at;
    if (!mapped_[part]) return transfers_->stage(tensors_[part], offset, data, size);
    memcpy(mapped_[part] + offset, data, size);
}

Bus::Ticket GpuStore::move(const std::vector<Move>& moves, bool to_device) {
    copies_.clear();
    bool settled = false;
    for (const auto& [slot, part, ram] : moves) {
        const ggml_copy copy{tensors_[part], slot * tensors_[part]->nb[2], tensors_[part]->nb[2], ram};
        if (transfers_->is_pinned(ram)) {
            copies_.push_back(copy);
            continue;
        }
        if (!std::exchange(settled, true)) transfers_->settle();
        to_device ? write(slot, part, 0, ram, copy.bytes)
                  : transfers_->fetch(copy.tensor, copy.offset, ram, copy.bytes);
    }
    if (settled) flush();
    return copies_.empty() ? 0 : transfers_->submit(copies_, to_device);
}

}  // namespace moe
