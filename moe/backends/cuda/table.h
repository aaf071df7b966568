// How upstream's kernels find a streamed expert. Ids, shapes and launches stay the resident model's, since MMQ's tiles
// and stream-k cuts depend on the number of experts: only the address is looked up.
//
// In place of its weights a kernel gets the marked address of a table. For each expert that holds how far to move the
// pointer, so that the kernel's own arithmetic then ends in the expert's slot.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GGML_CUDA_ANYWHERE __host__ __device__ __forceinline__
#else
#define GGML_CUDA_ANYWHERE inline
#endif

// Above every address, so that the kernels' checks of alignment come out as they do for weights.
constexpr uintptr_t GGML_CUDA_TABLE_MARK = uintptr_t(1) << 62;

// Adding to the pointer lets the compiler keep what it knows about it, which loading another would not.
template <class Weight>
GGML_CUDA_ANYWHERE const Weight* ggml_cuda_weights_for(const Weight* weights, int expert) {
    const auto address = reinterpret_cast<uintptr_t>(weights);
    const int64_t distance =
        address & GGML_CUDA_TABLE_MARK ? reinterpret_cast<const int64_t*>(address ^ GGML_CUDA_TABLE_MARK)[expert] : 0;
    return static_cast<const Weight*>(static_cast<const void*>(reinterpret_cast<const char*>(weights) + distance));
}
