// include/copy_queue.h on two streams, one each way, since the bus carries both at once. A call waits for the other
// stream only if they share memory. After each call's copies the card writes their number to pinned memory, so waiting
// takes none of the driver's locks, which the thread that launches needs.
#include <chrono>
#include <map>
#include <mutex>

#include "backends/copy_order.h"
#include "backends/cuda/real_card.h"
#include "backends/or_nothing.h"
#include "engine/os/pages.h"
#include "platform/platform.h"

namespace {

constexpr size_t kCacheLine = 64;
constexpr auto kSpin = std::chrono::milliseconds(1);
constexpr uint64_t kNapNs = 50 * moe::kMicrosecond;

void require(cudaError_t status) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // left standing, it would abort upstream's next launch
    throw std::runtime_error(cudaGetErrorString(status));
}

void require(CUresult status) {
    const char* text = "unknown error";
    if (status == CUDA_SUCCESS) return;
    cuGetErrorString(status, &text);
    throw std::runtime_error(text);
}

}  // namespace

struct ggml_copy_queue {
public:
    explicit ggml_copy_queue(int device) : device_(device) {
        enter();
        require(cudaDeviceGetAttribute(&takes_batches_, cudaDevAttrCanUseHostPointerForRegisteredMem, device));
        auto* const words = static_cast<std::atomic<uint32_t>*>(allocate(2 * kCacheLine));
        require(cudaEventCreateWithFlags(&joint_, cudaEventDisableTiming));
        for (Lane& lane : lanes_) {
            require(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
            lane.done = words + (&lane - lanes_) * kCacheLine / sizeof *words;
            require(cudaHostGetDevicePointer(&lane.done_on_card, lane.done, 0));
        }
    }

    ~ggml_copy_queue() {
        for (const Lane& lane : lanes_) {
            cudaStreamSynchronize(lane.stream);
            cudaStreamDestroy(lane.stream);
        }
        cudaEventDestroy(joint_);
        for (const auto& [memory, pages] : pinned_) cudaHostUnregister(memory);
        cudaGetLastError();
    }

    // Ours are huge pages, and stay out of child processes and core dumps.
    void* allocate(size_t bytes) {
        auto pages = std::make_unique<moe::Pages>(bytes);
        pages->populate(0, bytes);
        void* const memory = pages->data();
        pin(memory, bytes, std::move(pages));
        return memory;
    }

    void pin(void* memory, size_t bytes, std::unique_ptr<moe::Pages> owned) {
        enter();
        const cudaError_t status = cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped);
        const bool by_another_card = !owned && status == cudaErrorHostMemoryAlreadyRegistered;
        if (by_another_card) return void(cudaGetLastError());
        require(status);
        const std::lock_guard lock(mutex_);
        pinned_[memory] = std::move(owned);
    }

    void release(void* memory) {
        enter();
        require(cudaHostUnregister(memory));
        const std::lock_guard lock(mutex_);
        pinned_.erase(memory);
    }

    uint64_t submit(const ggml_copy* copies, size_t count, bool to_device) {
        const std::lock_guard lock(mutex_);
        enter();
        const Order::Queued queued = order_.add(copies, count, to_device, finished());
        const Lane &lane = lanes_[queued.lane], &other = lanes_[!queued.lane];
        if (queued.after_the_other) {
            require(cudaEventRecord(joint_, other.stream));
            require(cudaStreamWaitEvent(lane.stream, joint_));
        }
        targets_.clear();
        sources_.clear();
        sizes_.clear();
        for (const ggml_copy* copy = copies; copy != copies + count; ++copy) {
            void* const slot = static_cast<char*>(copy->tensor->data) + copy->offset;
            targets_.push_back(to_device ? slot : copy->host);
            sources_.push_back(to_device ? copy->host : slot);
            sizes_.push_back(copy->bytes);
        }
        takes_batches_ ? copy_as_batch(lane.stream) : copy_one_by_one(lane.stream);
        require(cuStreamWriteValue32(lane.stream, CUdeviceptr(lane.done_on_card), queued.number, 0));
        return queued.ticket;
    }

    bool has_landed(uint64_t ticket) { return order_.has_landed(ticket, finished()); }

    bool wait(uint64_t ticket, bool for_own) {
        const auto deadline = std::chrono::steady_clock::now() + kSpin;
        while (!(for_own ? has_landed(ticket) : order_.is_done(ticket, finished()))) {
            if (std::chrono::steady_clock::now() < deadline) continue;
            enter();
            for (const Lane& lane : lanes_) {
                if (const cudaError_t status = cudaStreamQuery(lane.stream); status != cudaErrorNotReady)
                    require(status);
            }
            moe::system_environment().sleep_until(moe::system_environment().now_ns() + kNapNs);
        }
        return true;
    }

private:
    using Order = moe::CopyOrder;
    struct Lane {
        cudaStream_t stream = nullptr;
        std::atomic<uint32_t>* done = nullptr;
        void* done_on_card = nullptr;
    };

    void copy_as_batch(cudaStream_t stream) {
        cudaMemcpyAttributes in_order = {};
        in_order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
        size_t from_the_first = 0;
        require(cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(), &in_order,
                                     &from_the_first, 1, stream));
    }

    void copy_one_by_one(cudaStream_t stream) {
        for (size_t i = 0; i < sizes_.size(); ++i)
            require(cudaMemcpyAsync(targets_[i], sources_[i], sizes_[i], cudaMemcpyDefault, stream));
    }

    // Any thread may come here, and the driver's own calls do not give it a context.
    void enter() const { require(cudaSetDevice(device_)); }
    Order::Finished finished() const { return {lanes_[0].done->load(), lanes_[1].done->load()}; }

    const int device_;
    int takes_batches_ = 0;  // a batch uses the host's own pointers on the card, which under WSL2 kills the context
    Lane lanes_[2];
    cudaEvent_t joint_ = nullptr;

    std::mutex mutex_;
    Order order_;
    std::map<void*, std::unique_ptr<moe::Pages>> pinned_;
    std::vector<void*> targets_;
    std::vector<const void*> sources_;
    std::vector<size_t> sizes_;
};

namespace moe::cuda {

const ggml_copy_calls kCopyCalls = {
    [](const ggml_tensor*) -> void* { return nullptr; },
    [](const ggml_tensor* on) {
        return or_nothing([&] { return new ggml_copy_queue(device_of(ggml_backend_buffer_get_type(on->buffer))); });
    },
    [](ggml_copy_queue* queue, size_t bytes) { return or_nothing([&] { return queue->allocate(bytes); }); },
    [](ggml_copy_queue* queue, void* memory) { or_nothing([&] { return queue->release(memory), true; }); },
    [](ggml_copy_queue* queue, const ggml_copy* copies, size_t count, bool to_device) {
        return or_nothing([&] { return queue->submit(copies, count, to_device); });
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return or_nothing([&] { return queue->wait(ticket, false); }); },
    [](ggml_copy_queue* queue) { delete queue; },
    [](ggml_copy_queue* queue, void* memory, size_t bytes) {
        return or_nothing([&] { return queue->pin(memory, bytes, nullptr), true; });
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return queue->has_landed(ticket); },
    [](ggml_copy_queue* queue, uint64_t ticket) { return or_nothing([&] { return queue->wait(ticket, true); }); },
};

}  // namespace moe::cuda
