// Slots in GPU memory, laid out as expert tensors whose third dimension counts slots: one for each part and binding.
#pragma once

#include "bind/ggml/sparse_buffer.h"
#include "bind/ggml/transfers.h"
#include "include/expert_stream.h"

namespace moe {

class GpuStore final : public DeviceStore, public Bus {
public:
    // Where the memory is mapped (unified memory, resizable BAR), reads are written straight into it. A bank with
    // idle slots needs the stock, and then its tensors count only its fewest slots.
    GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers,
             const std::shared_ptr<PieceStock>& stock, bool force_staging);
    ~GpuStore() override { transfers_->drain(); }

    // Null if its experts have no such part.
    const ggml_expert_bank* bank(size_t part) const { return part < parts_.size() ? &parts_[part].bank : nullptr; }

    void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) override;
    void expect_writes_from(const std::vector<std::shared_ptr<Pages>>& sources) override { transfers_->adopt(sources); }
    void flush() override { transfers_->flush(); }
    int binding_slots() const override { return each_; }
    void resize(int slots) override;
    void back(int slots) override;
    void settle() override { transfers_->settle(); }

    uint8_t* allocate(uint64_t bytes) override { return transfers_->allocate(bytes); }
    void release(uint8_t* ram) override { transfers_->release(ram); }
    Ticket upload(const std::vector<Move>& moves) override { return move(moves, true); }
    Ticket download(const std::vector<Move>& moves) override { return move(moves, false); }
    void wait(Ticket ticket) override { transfers_->wait(ticket); }
    void wait_for_own(Ticket ticket) override { transfers_->wait_for_own(ticket); }
    bool has_landed(Ticket ticket) override { return transfers_->has_landed(ticket); }

private:
    // Each tensor stays the same object, which the streams and the copy queue point to.
    struct Bindings {
        std::vector<ggml_tensor> tensors;
        std::vector<ggml_backend_buffer_ptr> buffers;
        std::vector<uint8_t*> mapped;
        ggml_expert_bank bank;
    };

    void give_memory(int slots);
    ggml_backend_buffer_ptr allocate_for(ggml_tensor& tensor) const;
    void give_sparse_memory(const Bank& bank, int fewest_slots, const std::shared_ptr<PieceStock>& stock);
    uint64_t bytes_of(int slots, size_t part) const;
    ggml_copy locate(int slot, int part) const;
    Ticket move(const std::vector<Move>& moves, bool to_device);

    const std::shared_ptr<Transfers> transfers_;
    const bool force_staging_;
    const int each_;
    std::vector<std::unique_ptr<SparseBuffer>> sparse_;  // by part, or none
    std::vector<Bindings> parts_;
    std::vector<ggml_copy> copies_;
};

}  // namespace moe
