// In place of the real one, so that copy_queue.cu compiles without the toolkit: the part of the runtime that it calls.
// Everything happens at once, and the card's memory is the CPU's.
#pragma once

#include <atomic>
#include <cstring>

#include "include/copy_queue.h"

struct FakeRuntime {
    bool takes_host_pointers = true;  // WSL2's does not
    size_t most_pinned = SIZE_MAX;
    bool is_dead = false;
    int batches = 0, single_copies = 0;
};
inline FakeRuntime runtime;

enum cudaError_t { cudaSuccess, cudaErrorNotReady, cudaErrorHostMemoryAlreadyRegistered, cudaErrorUnknown };
enum CUresult { CUDA_SUCCESS, CUDA_ERROR_UNKNOWN };
enum {
    cudaEventDisableTiming,
    cudaStreamNonBlocking,
    cudaHostRegisterPortable,
    cudaHostRegisterMapped,
    cudaMemcpySrcAccessOrderStream,
    cudaMemcpyDefault,
    cudaDevAttrCanUseHostPointerForRegisteredMem
};
using cudaStream_t = void*;
using cudaEvent_t = void*;
using CUdeviceptr = uintptr_t;
struct cudaMemcpyAttributes {
    int srcAccessOrder;
};

inline cudaError_t status() {
    return runtime.is_dead ? cudaErrorUnknown : cudaSuccess;
}
inline const auto does_nothing = [](auto...) { return status(); };
inline const auto &cudaGetLastError = does_nothing, &cudaSetDevice = does_nothing,
                  &cudaEventCreateWithFlags = does_nothing, &cudaEventDestroy = does_nothing,
                  &cudaEventRecord = does_nothing, &cudaStreamCreateWithFlags = does_nothing,
                  &cudaStreamDestroy = does_nothing, &cudaStreamSynchronize = does_nothing,
                  &cudaStreamQuery = does_nothing, &cudaStreamWaitEvent = does_nothing,
                  &cudaHostUnregister = does_nothing, &cuGetErrorString = does_nothing;

inline const char* cudaGetErrorString(cudaError_t) {
    return "unknown error";
}
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) {
    return *value = runtime.takes_host_pointers, status();
}
inline cudaError_t cudaHostRegister(void*, size_t bytes, int) {
    return bytes > runtime.most_pinned ? cudaErrorUnknown : status();
}

// Where the host's pointers will not do, the card's differ from them.
inline uintptr_t in_other_view(uintptr_t address) {
    return runtime.takes_host_pointers ? address : ~address;
}
inline cudaError_t cudaHostGetDevicePointer(void** on_card, void* on_host, int) {
    return *on_card = reinterpret_cast<void*>(in_other_view(reinterpret_cast<uintptr_t>(on_host))), status();
}
inline CUresult cuStreamWriteValue32(cudaStream_t, CUdeviceptr on_card, uint32_t value, int) {
    if (runtime.is_dead) return CUDA_ERROR_UNKNOWN;
    return *reinterpret_cast<std::atomic<uint32_t>*>(in_other_view(on_card)) = value, CUDA_SUCCESS;
}

inline cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int, cudaStream_t) {
    return ++runtime.single_copies, memcpy(to, from, bytes), status();
}
inline cudaError_t cudaMemcpyBatchAsync(void** to, const void** from, size_t* bytes, size_t count,
                                        cudaMemcpyAttributes*, size_t*, size_t, cudaStream_t) {
    ++runtime.batches;
    runtime.is_dead |= !runtime.takes_host_pointers;
    for (size_t i = 0; i < count && !runtime.is_dead; ++i) memcpy(to[i], from[i], bytes[i]);
    return cudaSuccess;
}

namespace moe::cuda {

inline int device_of(ggml_backend_buffer_type_t) {
    return 0;
}
extern const ggml_copy_calls kCopyCalls;

}  // namespace moe::cuda
