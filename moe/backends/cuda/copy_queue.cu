// include/copy_queue.h on a stream of its own. After each call's copies the card writes their ticket to pinned memory,
// so waiting takes none of the driver's locks, which the thread that launches needs.
#include <chrono>
#include <map>
#include <mutex>
#include <thread>

#include "backends/cuda/real_card.h"
#include "backends/or_nothing.h"
#include "engine/os/pages.h"
#include "ggml-cuda.h"

namespace {

constexpr auto kSpin = std::chrono::milliseconds(1);
constexpr auto kNap = std::chrono::microseconds(50);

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

int device_of(const ggml_tensor* tensor) {
    int device = 0;
    while (ggml_backend_cuda_buffer_type(device) != ggml_backend_buffer_get_type(tensor->buffer)) ++device;
    return device;
}

}  // namespace

struct ggml_copy_queue {
public:
    explicit ggml_copy_queue(int device) : device_(device) {
        enter();
        require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
        done_ = static_cast<std::atomic<uint32_t>*>(allocate(sizeof *done_));
    }

    ~ggml_copy_queue() {
        cudaStreamSynchronize(stream_);
        cudaStreamDestroy(stream_);
        for (const auto& [memory, pages] : pinned_) cudaHostUnregister(memory);
        cudaGetLastError();
    }

    // Huge pages are pinned several times faster than the runtime's own.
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
        if (status == cudaErrorHostMemoryAlreadyRegistered) return void(cudaGetLastError());  // by another card's queue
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
        targets_.clear();
        sources_.clear();
        sizes_.clear();
        for (const ggml_copy* copy = copies; copy != copies + count; ++copy) {
            void* const slot = static_cast<char*>(copy->tensor->data) + copy->offset;
            targets_.push_back(to_device ? slot : copy->host);
            sources_.push_back(to_device ? copy->host : slot);
            sizes_.push_back(copy->bytes);
        }
        static const bool singly = getenv("X_SINGLY");
        if (singly) {
            for (size_t i = 0; i < count; ++i)
                require(cudaMemcpyAsync(targets_[i], sources_[i], sizes_[i], cudaMemcpyDefault, stream_));
        } else {
            cudaMemcpyAttributes in_order = {};
            in_order.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
            size_t from_the_first = 0;
            require(cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), count, &in_order,
                                         &from_the_first, 1, stream_));
        }
        const uint64_t ticket = ++submitted_;
        require(cuStreamWriteValue32(stream_, done_on_card(), uint32_t(ticket), CU_STREAM_WRITE_VALUE_DEFAULT));
        return ticket;
    }

    bool wait(uint64_t ticket) {
        const auto deadline = std::chrono::steady_clock::now() + kSpin;
        while (!is_done(ticket)) {
            if (std::chrono::steady_clock::now() < deadline) continue;
            enter();
            if (const cudaError_t status = cudaStreamQuery(stream_); status != cudaErrorNotReady) require(status);
            std::this_thread::sleep_for(kNap);
        }
        return true;
    }

    void hold_back(cudaStream_t stream, uint64_t ticket) {
        static const bool on_host = getenv("X_HOST_WAIT");
        if (on_host) wait(ticket);
        if (!is_done(ticket)) CU_CHECK(cuStreamWaitValue32(stream, done_on_card(), ticket, CU_STREAM_WAIT_VALUE_GEQ));
    }

private:
    // Any thread may come here, and the driver's own calls do not give it a context.
    void enter() const { require(cudaSetDevice(ggml_cuda_info().devices[device_].physical_device)); }

    CUdeviceptr done_on_card() const {
        void* address = nullptr;
        require(cudaHostGetDevicePointer(&address, done_, 0));
        return reinterpret_cast<CUdeviceptr>(address);
    }

    // The card counts in 32 bits.
    bool is_done(uint64_t ticket) const {
        const uint32_t done = done_->load();
        const uint64_t submitted = submitted_;
        return ticket <= submitted - uint32_t(submitted - done);
    }

    const int device_;
    cudaStream_t stream_ = nullptr;
    std::atomic<uint32_t>* done_ = nullptr;
    std::atomic<uint64_t> submitted_{0};

    std::mutex mutex_;
    std::map<void*, std::unique_ptr<moe::Pages>> pinned_;
    std::vector<void*> targets_;
    std::vector<const void*> sources_;
    std::vector<size_t> sizes_;
};

namespace moe::cuda {

void follow_copies(cudaStream_t stream, ggml_copy_queue* queue, uint64_t ticket) {
    queue->hold_back(stream, ticket);
}

const ggml_copy_calls kCopyCalls = {
    [](const ggml_tensor*) -> void* { return nullptr; },
    [](const ggml_tensor* on) { return or_nothing([&] { return new ggml_copy_queue(device_of(on)); }); },
    [](ggml_copy_queue* queue, size_t bytes) { return or_nothing([&] { return queue->allocate(bytes); }); },
    [](ggml_copy_queue* queue, void* memory) { or_nothing([&] { return queue->release(memory), true; }); },
    [](ggml_copy_queue* queue, const ggml_copy* copies, size_t count, bool to_device) {
        return or_nothing([&] { return queue->submit(copies, count, to_device); });
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return or_nothing([&] { return queue->wait(ticket); }); },
    [](ggml_copy_queue* queue) { delete queue; },
    [](ggml_copy_queue* queue, void* memory, size_t bytes) {
        return or_nothing([&] { return queue->pin(memory, bytes, nullptr), true; });
    },
};

}  // namespace moe::cuda
