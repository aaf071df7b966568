#include "bind/ggml/gpu_store.h"

#include <cstring>
#include <utility>

#include "bind/ggml/devices.h"

namespace moe {

GpuStore::GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers,
                   const std::shared_ptr<PieceStock>& stock, bool force_staging)
    : transfers_(std::move(transfers)),
      force_staging_(force_staging),
      context_(ggml_init({kMaxParts * ggml_tensor_overhead(), nullptr, true})),
      buffers_(index.layers[bank.layers[0]].parts.size()) {
    for (size_t i = 0; i < buffers_.size(); ++i) {
        const TensorEntry& like = index.layers[bank.layers[0]].parts[i].tensor;
        tensors_[i] = ggml_new_tensor_3d(context_.get(), ggml_type(like.type), like.shape[0], like.shape[1], 1);
        ggml_format_name(tensors_[i], "slots like %s", like.name.c_str());
    }
    bank.idle_slots ? give_sparse_memory(bank, bank.fewest_slots(index), stock) : give_memory(bank.slots);
}

// With what a kernel reads past the last.
uint64_t GpuStore::bytes_of(int slots, size_t part) const {
    ggml_tensor like = *tensors_[part];
    like.ne[2] = slots;
    like.nb[3] = slots * like.nb[2];
    return ggml_backend_buft_get_alloc_size(ggml_backend_dev_buffer_type(transfers_->device()), &like);
}

void GpuStore::give_sparse_memory(const Bank& bank, int fewest_slots, const std::shared_ptr<PieceStock>& stock) {
    for (size_t part = 0; part < buffers_.size(); ++part) {
        SparseBuffer& memory = *sparse_.emplace_back(
            std::make_unique<SparseBuffer>(stock, bytes_of(bank.slots, part), bytes_of(bank.sure_slots(), part)));
        buffers_[part] = memory.make_buffer();
        ggml_backend_buffer_set_usage(buffers_[part].get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        ggml_tensor& tensor = *tensors_[part];
        tensor.ne[2] = fewest_slots;
        tensor.nb[3] = fewest_slots * tensor.nb[2];
        ggml_backend_tensor_alloc(buffers_[part].get(), &tensor, memory.base());
        mapped_[part] = transfers_->add(&tensor, force_staging_);
    }
}

void GpuStore::back(int slots) {
    for (size_t part = 0; part < sparse_.size(); ++part) sparse_[part]->back({{0, bytes_of(slots, part)}});
}

// Each tensor stays the same object, which the streams point to.
void GpuStore::give_memory(int slots) {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(transfers_->device());
    const bool needs_zeros = traits_of(transfers_->device()).reads_past_weights;
    std::vector<ggml_tensor> tensors;
    std::vector<ggml_backend_buffer_ptr> buffers;
    for (size_t part = 0; part < buffers_.size(); ++part) {
        ggml_tensor& next = tensors.emplace_back(*tensors_[part]);
        next.ne[2] = slots;
        next.nb[3] = slots * next.nb[2];
        next.buffer = nullptr;
        next.data = nullptr;
        const auto& buffer =
            buffers.emplace_back(ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, &next)));
        if (!buffer)
            throw Error(format("%s has no room for the slots: lower ONEBIT_MOE_SLOTS, or use auto",
                               ggml_backend_dev_name(transfers_->device())));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        if (needs_zeros) ggml_backend_buffer_clear(buffer.get(), 0);
        ggml_backend_tensor_alloc(buffer.get(), &next, ggml_backend_buffer_get_base(buffer.get()));
    }
    buffers_ = std::move(buffers);
    for (size_t part = 0; part < buffers_.size(); ++part) *tensors_[part] = tensors[part];
    for (size_t part = 0; part < buffers_.size(); ++part)
        mapped_[part] = transfers_->add(tensors_[part], force_staging_);
}

void GpuStore::resize(int slots) {
    transfers_->settle();
    give_memory(slots);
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
