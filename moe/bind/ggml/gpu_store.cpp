#include "bind/ggml/gpu_store.h"

#include <cstring>
#include <utility>

#include "bind/ggml/devices.h"

namespace moe {
namespace {

ggml_tensor with_slots(ggml_tensor like, int slots) {
    like.ne[2] = slots;
    like.nb[3] = slots * like.nb[2];
    like.buffer = nullptr;
    like.data = nullptr;
    return like;
}

}  // namespace

GpuStore::GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers,
                   const std::shared_ptr<PieceStock>& stock, bool force_staging)
    : transfers_(std::move(transfers)), force_staging_(force_staging), each_(bank.binding_slots) {
    const ggml_context_ptr context(ggml_init({kMaxParts * ggml_tensor_overhead(), nullptr, true}));
    const size_t count = bank.bindings();
    for (const Part& part : index.layers[bank.layers[0]].parts) {
        const TensorEntry& like = part.tensor;
        ggml_tensor* const one = ggml_new_tensor_2d(context.get(), ggml_type(like.type), like.shape[0], like.shape[1]);
        Bindings& bindings = parts_.emplace_back();
        bindings.tensors.assign(count, with_slots(*ggml_format_name(one, "slots like %s", like.name.c_str()), 0));
        bindings.buffers.resize(count);
        bindings.mapped.resize(count);
        bindings.bank = {bindings.tensors.data(), each_, 0};
    }
    bank.idle_slots ? give_sparse_memory(bank, bank.fewest_slots(index), stock) : give_memory(bank.slots);
}

// With what a kernel reads past the last.
uint64_t GpuStore::bytes_of(int slots, size_t part) const {
    const ggml_tensor like = with_slots(parts_[part].tensors[0], slots);
    return ggml_backend_buft_get_alloc_size(ggml_backend_dev_buffer_type(transfers_->device()), &like);
}

void GpuStore::give_sparse_memory(const Bank& bank, int fewest_slots, const std::shared_ptr<PieceStock>& stock) {
    for (size_t part = 0; part < parts_.size(); ++part) {
        SparseBuffer& memory = *sparse_.emplace_back(
            std::make_unique<SparseBuffer>(stock, bytes_of(bank.slots, part), bytes_of(bank.sure_slots(), part)));
        auto& [tensors, buffers, mapped, view] = parts_[part];
        buffers[0] = memory.make_buffer();
        ggml_backend_buffer_set_usage(buffers[0].get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        tensors[0] = with_slots(tensors[0], view.slots = fewest_slots);
        ggml_backend_tensor_alloc(buffers[0].get(), &tensors[0], memory.base());
        mapped[0] = transfers_->add(&tensors[0], force_staging_);
    }
}

void GpuStore::back(int slots) {
    for (size_t part = 0; part < sparse_.size(); ++part) sparse_[part]->back({{0, bytes_of(slots, part)}});
}

ggml_backend_buffer_ptr GpuStore::allocate_for(ggml_tensor& tensor) const {
    ggml_backend_buffer_type_t type = ggml_backend_dev_buffer_type(transfers_->device());
    ggml_backend_buffer_ptr buffer(
        ggml_backend_buft_alloc_buffer(type, ggml_backend_buft_get_alloc_size(type, &tensor)));
    if (!buffer)
        throw Error(format("%s has no room for the slots: lower ONEBIT_MOE_SLOTS, or use auto",
                           ggml_backend_dev_name(transfers_->device())));
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    if (traits_of(transfers_->device()).reads_past_weights) ggml_backend_buffer_clear(buffer.get(), 0);
    ggml_backend_tensor_alloc(buffer.get(), &tensor, ggml_backend_buffer_get_base(buffer.get()));
    return buffer;
}

// Only the bindings whose size changes get new memory.
void GpuStore::give_memory(int slots) {
    struct Change {
        Bindings& of;
        size_t binding;
        ggml_tensor tensor;
        ggml_backend_buffer_ptr buffer;
    };
    std::vector<Change> changes;
    for (Bindings& part : parts_) {
        for (int binding = 0; binding < int(part.tensors.size()); ++binding) {
            ggml_tensor next = with_slots(part.tensors[binding], std::clamp(slots - binding * each_, 0, each_));
            if (next.ne[2] == part.tensors[binding].ne[2]) continue;
            ggml_backend_buffer_ptr buffer = next.ne[2] ? allocate_for(next) : nullptr;
            changes.push_back({part, size_t(binding), next, std::move(buffer)});
        }
    }
    for (Bindings& part : parts_) part.bank.slots = slots;
    for (auto& [part, binding, tensor, buffer] : changes) {
        part.tensors[binding] = tensor;
        part.buffers[binding] = std::move(buffer);
    }
    for (auto& [part, binding, tensor, buffer] : changes)
        part.mapped[binding] = tensor.buffer ? transfers_->add(&part.tensors[binding], force_staging_) : nullptr;
}

void GpuStore::resize(int slots) {
    transfers_->settle();
    give_memory(slots);
}

ggml_copy GpuStore::locate(int slot, int part) const {
    const ggml_tensor& binding = parts_[part].tensors[slot / each_];
    return {&binding, slot % each_ * binding.nb[2], binding.nb[2], nullptr};
}

void GpuStore::write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) {
    const ggml_copy place = locate(slot, part);
    uint8_t* const mapped = parts_[part].mapped[slot / each_];
    if (!mapped) return transfers_->stage(place.tensor, place.offset + at, data, size);
    memcpy(mapped + place.offset + at, data, size);
}

Bus::Ticket GpuStore::move(const std::vector<Move>& moves, bool to_device) {
    copies_.clear();
    bool settled = false;
    for (const auto& [slot, part, ram] : moves) {
        ggml_copy copy = locate(slot, part);
        copy.host = ram;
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
