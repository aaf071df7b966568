// card.h on the CUDA runtime. Small copies are kernels that reach pinned memory themselves, which start sooner than
// the copy engine does and do not wait behind its uploads.
#include <chrono>

#include "backends/cuda/real_card.h"
#include "ggml-cuda.h"
#include "unary.cuh"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256, kPostThreads = 1024;
constexpr auto kSpin = std::chrono::milliseconds(2);

// Accesses to RAM are made `repeats` times, for narrow_bus.cu.
template <class Value>
__device__ Value from_ram(const Value* from, int repeats) {
    Value value = *from;
    for (int i = 1; i < repeats; ++i) value = *static_cast<const volatile Value*>(from);
    return value;
}

__device__ void to_ram(uint32_t* to, uint32_t value, int repeats) {
    for (int i = 0; i < repeats; ++i) *static_cast<volatile uint32_t*>(to) = value;
}

__device__ float* row_of(const Rows& rows, uint32_t row) {
    return rows.data + size_t(row / rows.per_token) * rows.token_stride + size_t(row % rows.per_token) * rows.stride;
}

// A warp turns 32 values into what upstream's quantize_q8_1 does, which has no device function to call.
__device__ void quantize(float value, Quantized into, size_t index, int repeats) {
    const float largest = warp_reduce_max<QK8_1>(fabsf(value)), scale = largest / 127.0f;
    const int8_t quant = largest == 0.0f ? 0 : roundf(value / scale);
    const half2 halves = make_half2(scale, scale * warp_reduce_sum<QK8_1>(int(quant)));
    uint32_t word = uint32_t(uint8_t(quant)) << index % 4 * 8;
    word |= __shfl_xor_sync(~0u, word, 1);
    word |= __shfl_xor_sync(~0u, word, 2);
    if (index % 4 == 0) to_ram(reinterpret_cast<uint32_t*>(into.quants + index), word, repeats);
    memcpy(&word, &halves, sizeof word);
    if (index % QK8_1 == 0) to_ram(reinterpret_cast<uint32_t*>(into.halves) + index / QK8_1, word, repeats);
}

// One block, so that a barrier can put the flag after the parcels.
__global__ void post_kernel(const Post post, int repeats) {
    ggml_cuda_pdl_sync();
    const Rows& input = post.input;
    for (uint32_t i = threadIdx.x; post.quantized.quants && i < input.width * input.per_token * input.tokens;
         i += blockDim.x)
        quantize(row_of(input, i / input.width)[i % input.width], post.quantized, i, repeats);
    for (const Parcel& parcel : post.parcels) {
        for (uint32_t i = threadIdx.x; i < parcel.width * parcel.rows; i += blockDim.x)
            to_ram(parcel.to + i, parcel.from[size_t(i / parcel.width) * parcel.stride + i % parcel.width], repeats);
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence_system();
    *reinterpret_cast<volatile uint32_t*>(post.arrived) = 1;
}

// A thread for each value. The block that ends last sets the flag.
__global__ void exchange_kernel(const __grid_constant__ Exchange exchange, int repeats) {
    const uint32_t column = blockIdx.x * blockDim.x + threadIdx.x, row = exchange.listed[blockIdx.y].row;
    const bool is_inside = column < exchange.rows.width;
    const size_t index = size_t(row) * exchange.rows.width + column;
    float value = 0;
    if (is_inside && exchange.sums) {
        const Epilogue& epilogue = exchange.epilogue;
        const size_t own = size_t(exchange.listed[blockIdx.y].expert) * exchange.rows.stride + column;
        value = from_ram(exchange.sums + index, repeats);
        const float gate = exchange.gate_sums ? from_ram(exchange.gate_sums + index, repeats) : 0;
        value += epilogue.bias ? epilogue.bias[own] : epilogue.no_bias;
        if (exchange.gate_sums) {
            value = ggml_cuda_op_glu_single(ggml_glu_op(epilogue.gate),
                                            gate + (epilogue.gate_bias ? epilogue.gate_bias[own] : epilogue.no_bias),
                                            value, epilogue.limit);
        }
    }
    ggml_cuda_pdl_sync();
    if (is_inside) {
        float& on_card = row_of(exchange.rows, row)[column];
        exchange.sums ? on_card = value : value = on_card;
        if (exchange.arrived) quantize(value, exchange.quantized, index, repeats);
    }
    if (!exchange.arrived) return;
    __syncthreads();
    if (threadIdx.x != 0) return;
    __threadfence_system();
    const unsigned last = gridDim.x * gridDim.y - 1;
    if (atomicInc(exchange.ended, last) != last) return;
    __threadfence_system();
    *reinterpret_cast<volatile uint32_t*>(exchange.arrived) = 1;
}

// No kernel writes its source, so the way over the bus overlaps with the one before.
__global__ void upload_kernel(uint32_t* to, const uint32_t* from, size_t words, int repeats) {
    ggml_cuda_pdl_lc();
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    const uint32_t word = i < words ? from_ram(from + i, repeats) : 0;
    ggml_cuda_pdl_sync();
    if (i < words) to[i] = word;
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

    void post(const Post& post) override { launch(post_kernel, 1, kPostThreads, post, bus_divisor()); }

    void exchange(const Exchange& exchange) override {
        const dim3 blocks((exchange.rows.width + kThreads - 1) / kThreads, exchange.count);
        launch(exchange_kernel, blocks, kThreads, exchange, bus_divisor());
    }

    void copy(void* to, const void* from, size_t bytes) override {
        CUDA_CHECK(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, context_.stream()));
    }

    void upload(void* to, const void* from, size_t bytes) override {
        const size_t words = bytes / sizeof(uint32_t);
        launch(upload_kernel, (words + kThreads - 1) / kThreads, kThreads, static_cast<uint32_t*>(to),
               static_cast<const uint32_t*>(from), words, bus_divisor());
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
    void launch(Kernel kernel, dim3 blocks, int threads, Arguments... arguments) {
        ggml_cuda_kernel_launch(kernel, {blocks, dim3(threads), 0, context_.stream()}, arguments...);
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
