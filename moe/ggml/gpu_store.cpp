#include "ggml/gpu_store.h"

#include <cstring>

namespace moe {

GpuStore::GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers, bool force_staging)
    : transfers_(std::move(transfers)), context_(ggml_init({kMaxParts * ggml_tensor_overhead(), nullptr, true})) {
    ggml_backend_dev_t device = transfers_->device();
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(device);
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
        mapped_[i] = transfers_->add(tensors_[i], force_staging);
    }
}

void GpuStore::write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) {
    const uint64_t offset = slot * tensors_[part]->nb[2] + at;
    if (!mapped_[part]) return transfers_->stage(tensors_[part], offset, data, size);
    memcpy(mapped_[part] + offset, data, size);
}

Bus::Ticket GpuStore::move(const std::vector<Move>& moves, bool to_device) {
    copies_.clear();
    for (const auto& [slot, part, ram] : moves)
        copies_.push_back({tensors_[part], slot * tensors_[part]->nb[2], tensors_[part]->nb[2], ram});
    return transfers_->submit(copies_, to_device);
}

}  // namespace moe
