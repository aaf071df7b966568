// Slots in GPU memory, laid out as expert tensors whose third dimension counts slots.
#pragma once

#include <mutex>

#include "core/store.h"
#include "ggml-cpp.h"

namespace moe {

// Batched, asynchronous copies to and from one GPU, apart from the graph's own commands.
class Transfers {
public:
    explicit Transfers(ggml_backend_dev_t device) : device_(device) {}
    ~Transfers() { flush(); }

    ggml_backend_dev_t device() const { return device_; }
    // Sets up what the calls below need, so that they cannot fail for lack of it.
    void prepare(bool staging);
    uint8_t* allocate_pinned(uint64_t bytes);

    // From any memory, through the staging buffer.
    void stage(ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size);
    // From and to pinned memory, which is in use until flush().
    void upload(ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size);
    void download(const ggml_tensor* tensor, uint64_t offset, uint8_t* data, size_t size);
    void flush();

private:
    // One segment is filled while the others are on their way.
    static constexpr int kSegments = 4;
    static constexpr uint64_t kSegmentBytes = 4 * MiB;

    ggml_backend_dev_t const device_;
    std::vector<ggml_backend_buffer_ptr> pinned_;
    ggml_backend_ptr backend_;
    ggml_backend_event_ptr sent_[kSegments];
    bool in_flight_[kSegments] = {};
    uint8_t* staging_ = nullptr;
    int segment_ = 0;
    uint64_t filled_ = 0;
    std::mutex mutex_;
    std::atomic<bool> pending_{false}, staged_{false};
};

class GpuStore final : public Store {
public:
    // Where the memory is mapped (unified memory, resizable BAR), reads are written straight into it.
    GpuStore(const Index& index, const Bank& bank, std::shared_ptr<Transfers> transfers, bool force_staging);
    ~GpuStore() override { transfers_->flush(); }

    ggml_tensor* tensor(int part) const { return tensors_[part]; }

    void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) override;
    void download(int slot, int part, uint8_t* into) override;
    void upload(int slot, int part, const uint8_t* from) override;
    void flush() override { transfers_->flush(); }
    uint8_t* allocate_tier(uint64_t bytes) override;

private:
    const std::shared_ptr<Transfers> transfers_;
    ggml_context_ptr context_;
    std::vector<ggml_backend_buffer_ptr> buffers_;
    ggml_tensor* tensors_[kMaxParts] = {};
    uint8_t* mapped_[kMaxParts] = {};
};

}  // namespace moe
