// include/kernel_copy.h.
#include "backends/cuda/real_card.h"
#include "ggml-backend-impl.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;
constexpr size_t kMostFromRam = 4 << 20;  // a larger copy takes as long as the wait that it would be spared

// Accesses to RAM are made `repeats` times, for narrow_bus.cu.
template <class Word>
__global__ void copy_kernel(Word* to, const Word* from, size_t width, size_t words, size_t stride, int repeats) {
    ggml_cuda_pdl_sync();
    const size_t i = size_t(blockIdx.x) * blockDim.x + threadIdx.x;
    for (int repeat = 0; repeat < repeats && i < words; ++repeat)
        __stwt(to + i, __ldcv(from + i / width * stride + i % width));
}

// The card's address for it, or null.
void* reach(const void* memory, int card, bool& is_ram) {
    cudaPointerAttributes found = {};
    if (cudaPointerGetAttributes(&found, memory) != cudaSuccess) return cudaGetLastError(), nullptr;
    is_ram |= found.type == cudaMemoryTypeHost;
    const bool is_own = found.type == cudaMemoryTypeDevice && found.device == card;
    return is_own || found.type == cudaMemoryTypeHost ? found.devicePointer : nullptr;
}

}  // namespace

bool kernel_copy(ggml_backend_t backend, void* to, const void* from, size_t row_bytes, size_t rows, size_t stride) {
    auto& context = *static_cast<ggml_backend_cuda_context*>(backend->context);
    ggml_cuda_set_device(context.device);
    const int card = ggml_cuda_info().devices[context.device].physical_device;
    bool is_ram = false;
    to = reach(to, card, is_ram);
    from = reach(from, card, is_ram);
    if (!to || !from || row_bytes * rows == 0 || (is_ram && row_bytes * rows > kMostFromRam)) return false;
    const auto in_words_like = [&](auto word) {
        using Word = decltype(word);
        if ((uintptr_t(to) | uintptr_t(from) | row_bytes | stride) % sizeof word) return false;
        const size_t width = row_bytes / sizeof word, words = width * rows;
        ggml_cuda_kernel_launch(copy_kernel<Word>,
                                {dim3((words + kThreads - 1) / kThreads), dim3(kThreads), 0, context.stream()},
                                static_cast<Word*>(to), static_cast<const Word*>(from), width, words,
                                stride / sizeof word, is_ram ? bus_divisor() : 1);
        return true;
    };
    return in_words_like(uint4()) || in_words_like(uint32_t());
}

}  // namespace moe::cuda
