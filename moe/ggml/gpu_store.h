// Slots in GPU memory, laid out as expert tensors whose third dimension counts slots.
#pragma once

#include <condition_variable>
#include <mutex>

#include "cache/store.h"
#include "ggml-cpp.h"
#include "include/copy_queue.h"

namespace moe {

// One GPU's copy queue, which its banks share. Every call throws an Error if it fails.
class Transfers {
public:
    Transfers(ggml_backend_dev_t device, const ggml_copy_calls& calls) : device_(device), calls_(calls) {}
    ~Transfers();

    ggml_backend_dev_t device() const { return device_; }
    // Call for each of the banks' tensors, before anything else. Returns the host's view of it, unless it is staged.
    uint8_t* add(const ggml_tensor* tensor, bool force_staging);
    uint8_t* allocate(uint64_t bytes);
    Bus::Ticket submit(const ggml_copy* copies, size_t count, bool to_device);
    void wait(Bus::Ticket ticket);
    // From any memory, through a pinned piece. Returns once the bytes have arrived.
    void stage(const ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size);
    // Waits, and ignores a failure.
    void drain(Bus::Ticket ticket) const { queue_&& calls_.wait(queue_, ticket); }

private:
    static constexpr int kPieces = 16;
    static constexpr uint64_t kPieceBytes = MiB;

    Bus::Ticket submit_staged(const ggml_copy& copy);

    ggml_backend_dev_t const device_;
    const ggml_copy_calls& calls_;
    ggml_copy_queue* queue_ = nullptr;
    std::mutex mutex_;
    std::condition_variable returned_;
    std::vector<uint8_t*> pieces_;
    std::vector<ggml_copy> staged_;

    std::mutex submitting_;
    std::vector<ggml_copy> taken_;
    Bus::Ticket last_staged_ = 0;
    bool staging_failed_ = false;
};

class GpuStore final : public DeviceStore, public Bus {
public:
    // Where the memory is mapped (unified memory, resizable BAR), reads are written straight into it.
    GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers, bool force_staging);
    ~GpuStore() override { transfers_->drain(last_move_); }

    ggml_tensor* tensor(int part) const { return tensors_[part]; }

    void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) override;

    uint8_t* allocate(uint64_t bytes) override { return transfers_->allocate(bytes); }
    Ticket upload(const std::vector<Move>& moves) override { return move(moves, true); }
    Ticket download(const std::vector<Move>& moves) override { return move(moves, false); }
    void wait(Ticket ticket) override { transfers_->wait(ticket); }

private:
    Ticket move(const std::vector<Move>& moves, bool to_device);

    const std::shared_ptr<Transfers> transfers_;
    ggml_context_ptr context_;
    std::vector<ggml_backend_buffer_ptr> buffers_;
    ggml_tensor* tensors_[kMaxParts] = {};
    uint8_t* mapped_[kMaxParts] = {};
    std::vector<ggml_copy> copies_;
    Ticket last_move_ = 0;
};

}  // namespace moe
