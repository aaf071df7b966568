#include "ggml/gpu_store.h"

#include <cstring>

namespace moe {

Transfers::~Transfers() {
    if (queue_) calls_.close(queue_);
}

uint8_t* Transfers::add(const ggml_tensor* tensor, bool force_staging) {
    if (!queue_) queue_ = calls_.open(tensor);
    if (!queue_) throw Error(format("cannot open %s for uploads", ggml_backend_dev_name(device_)));
    auto* const mapped = static_cast<uint8_t*>(force_staging ? nullptr : calls_.mapped_data(tensor));
    if (!mapped && pieces_.empty()) {
        uint8_t* const memory = allocate(kPieces * kPieceBytes);
        for (int i = 0; i < kPieces; ++i) pieces_.push_back(memory + i * kPieceBytes);
    }
    return mapped;
}

uint8_t* Transfers::allocate(uint64_t bytes) {
    if (void* memory = calls_.allocate(queue_, bytes)) return static_cast<uint8_t*>(memory);
    throw Error(format("%s cannot pin another %s of RAM: lower ONEBIT_MOE_RAM", ggml_backend_dev_name(device_),
                       format_size(bytes).c_str()));
}

Bus::Ticket Transfers::submit(const ggml_copy* copies, size_t count, bool to_device) {
    if (const uint64_t ticket = calls_.submit(queue_, copies, count, to_device)) return ticket;
    throw Error(format("%s refused a copy", ggml_backend_dev_name(device_)));
}

void Transfers::wait(Bus::Ticket ticket) {
    if (!calls_.wait(queue_, ticket)) throw Error(format("%s failed a copy", ggml_backend_dev_name(device_)));
}

void Transfers::stage(const ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size) {
    const auto give_back = [this](uint8_t* piece) {
        const std::lock_guard lock(mutex_);
        pieces_.push_back(piece);
        returned_.notify_one();
    };
    std::unique_lock lock(mutex_);
    returned_.wait(lock, [this] { return !pieces_.empty(); });
    const std::unique_ptr<uint8_t, decltype(give_back)> piece(pieces_.back(), give_back);
    pieces_.pop_back();
    lock.unlock();
    for (size_t done = 0; done < size; done += kPieceBytes) {
        const ggml_copy copy{tensor, offset + done, std::min(size - done, kPieceBytes), piece.get()};
        memcpy(piece.get(), data + done, copy.bytes);
        wait(submit_staged(copy));
    }
}

// A submission costs as much as a piece's copy, so whoever gets a turn takes the others' pieces along.
Bus::Ticket Transfers::submit_staged(const ggml_copy& copy) {
    std::unique_lock lock(mutex_);
    staged_.push_back(copy);
    lock.unlock();
    const std::lock_guard turn(submitting_);
    taken_.clear();
    lock.lock();
    taken_.swap(staged_);
    lock.unlock();
    if (!taken_.empty() && !staging_failed_) last_staged_ = calls_.submit(queue_, taken_.data(), taken_.size(), true);
    staging_failed_ = last_staged_ == 0;  // for good, as others' pieces were lost with it
    if (staging_failed_) throw Error(format("%s refused a copy", ggml_backend_dev_name(device_)));
    return last_staged_;
}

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
    return last_move_ = transfers_->submit(copies_.data(), copies_.size(), to_device);
}

}  // namespace moe
