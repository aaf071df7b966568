// card.h on the CUDA runtime. Small copies are kernels that reach pinned memory themselves, which start sooner than
// the copy engine does and do not wait behind its uploads.
#include <chrono>

#include "backends/cuda/real_card.h"
#include "ggml-cuda.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256, kPostThreads = 1024;
constexpr auto kSpin = std::chrono::milliseconds(2);

// One block, so that a barrier can put the flag after the parcels.
__global__ void post_kernel(const Post post) {
    ggml_cuda_pdl_sync();
    for (const Parcel& parcel : post.parcels) {
        for (uint32_t i = threadIdx.x; i < parcel.width * parcel.rows; i += blockDim.x)
            parcel.to[i] = parcel.from[size_t(i / parcel.width) * parcel.stride + i % parcel.width];
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence_system();
    *reinterpret_cast<volatile uint32_t*>(post.arrived) = 1;
}

__global__ void copy_kernel(uint32_t* to, const uint32_t* from, size_t words) {
    ggml_cuda_pdl_lc();
    ggml_cuda_pdl_sync();
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i < words) to[i] = from[i];
}

__global__ void copy_rows_kernel(uint32_t* to, const uint32_t* from, const int32_t* slots, size_t width) {
    ggml_cuda_pdl_sync();
    if (slots[blockIdx.x] < 0) return;
    for (size_t i = threadIdx.x; i < width; i += blockDim.x) to[blockIdx.x * width + i] = from[blockIdx.x * width + i];
}

class RealCard final : public Card {
public:
    explicit RealCard(ggml_backend_cuda_context& context) : context_(context) {}

    Memory allocate(size_t bytes) override {
        char* memory = nullptr;
        make_room(ggml_cuda_info().devices[context_.device].physical_device, bytes);
        if (!succeeds(cudaMalloc(&memory, bytes))) return nullptr;
        Memory owned(memory, cudaFree);
        CUDA_CHECK(cudaMemsetAsync(memory, 0, bytes, cudaStreamPerThread));
        CUDA_CHECK(cudaStreamSynchronize(cudaStreamPerThread));
        return owned;
    }

    Memory pin(size_t bytes) override {
        char* memory = nullptr;
        if (!succeeds(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped))) return nullptr;
        memset(memory, 0, bytes);
        return {memory, cudaFreeHost};
    }

    void post(const Post& post) override { launch(post_kernel, 1, kPostThreads, post); }

    void copy(void* to, const void* from, size_t bytes) override {
        const size_t words = bytes / sizeof(uint32_t);
        launch(copy_kernel, (words + kThreads - 1) / kThreads, kThreads, static_cast<uint32_t*>(to),
               static_cast<const uint32_t*>(from), words);
    }

    void copy_rows(void* to, const void* from, const int32_t* slots, size_t rows, size_t row_bytes) override {
        launch(copy_rows_kernel, rows, kThreads, static_cast<uint32_t*>(to), static_cast<const uint32_t*>(from), slots,
               row_bytes / sizeof(uint32_t));
    }

    void clear(void* memory, size_t bytes) override {
        CUDA_CHECK(cudaMemsetAsync(memory, 0, bytes, context_.stream()));
    }

    // The flag is seen some microseconds before the stream's end is.
    void wait_for(const std::atomic<uint32_t>& arrived) override {
        const auto deadline = std::chrono::steady_clock::now() + kSpin;
        while (!arrived.load(std::memory_order_acquire)) {
            if (std::chrono::steady_clock::now() > deadline) return synchronize();
        }
    }

    void synchronize() override { CUDA_CHECK(cudaStreamSynchronize(context_.stream())); }

private:
    // An error that is left standing would abort upstream's next launch.
    static bool succeeds(cudaError_t status) { return status == cudaSuccess || (cudaGetLastError(), false); }

    template <class Kernel, class... Arguments>
    void launch(Kernel kernel, size_t blocks, int threads, Arguments... arguments) {
        ggml_cuda_kernel_launch(kernel, {dim3(blocks), dim3(threads), 0, context_.stream()}, arguments...);
    }

    ggml_backend_cuda_context& context_;
};

}  // namespace

int device_of(ggml_backend_buffer_type_t type) {
    int device = 0;
    while (ggml_backend_cuda_buffer_type(device) != type) ++device;
    return ggml_cuda_info().devices[device].physical_device;
}

std::unique_ptr<Card> open_card(ggml_backend_cuda_context& context) {
    return std::make_unique<RealCard>(context);
}

}  // namespace moe::cuda
