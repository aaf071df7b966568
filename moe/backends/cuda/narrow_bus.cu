// For benchmarks: PYMOE_BUS_DIVISOR makes the bus that many times narrower, by repeating each large copy on its stream.
// The linker sends this library's copies here, upstream's too. Our kernels that reach RAM repeat their own accesses.
#include <algorithm>
#include <cstdlib>

#include "backends/cuda/real_card.h"
#include "platform/platform.h"

namespace moe::cuda {

int bus_divisor() {
    static const int divisor = [] {
        constexpr int kNarrowest = 16;
        const Variables variables = process_variables();
        const char* text = variables("PYMOE_BUS_DIVISOR");
        return std::clamp(text ? atoi(text) : 1, 1, kNarrowest);
    }();
    return divisor;
}

namespace {

constexpr size_t kLargeBytes = 32 << 10;  // a smaller copy takes its latency, on any bus

template <class Copy>
cudaError_t repeat(cudaMemcpyKind kind, size_t bytes, Copy copy) {
    const bool is_narrowed = kind != cudaMemcpyDeviceToDevice && kind != cudaMemcpyHostToHost && bytes >= kLargeBytes;
    cudaError_t status = copy();
    for (int i = 1; is_narrowed && i < bus_divisor() && status == cudaSuccess; ++i) status = copy();
    return status;
}

}  // namespace
}  // namespace moe::cuda

extern "C" {

cudaError_t __real_cudaMemcpyAsync(void*, const void*, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t __wrap_cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t stream) {
    return moe::cuda::repeat(kind, bytes, [&] { return __real_cudaMemcpyAsync(to, from, bytes, kind, stream); });
}

cudaError_t __real_cudaMemcpy2DAsync(void*, size_t, const void*, size_t, size_t, size_t, cudaMemcpyKind, cudaStream_t);
cudaError_t __wrap_cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width,
                                     size_t height, cudaMemcpyKind kind, cudaStream_t stream) {
    return moe::cuda::repeat(kind, width * height, [&] {
        return __real_cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, width, height, kind, stream);
    });
}

// Only the copy queue makes these, of experts.
cudaError_t __real_cudaMemcpyBatchAsync(void* const*, const void* const*, const size_t*, size_t, cudaMemcpyAttributes*,
                                        size_t*, size_t, cudaStream_t);
cudaError_t __wrap_cudaMemcpyBatchAsync(void* const* to, const void* const* from, const size_t* sizes, size_t count,
                                        cudaMemcpyAttributes* hints, size_t* hinted, size_t hint_count,
                                        cudaStream_t stream) {
    return moe::cuda::repeat(cudaMemcpyDefault, SIZE_MAX, [&] {
        return __real_cudaMemcpyBatchAsync(to, from, sizes, count, hints, hinted, hint_count, stream);
    });
}
}
