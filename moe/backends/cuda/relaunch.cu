// A kernel is loaded at its first use. If the card is full then, the driver never loads it, not even at cuFuncLoad,
// and every later launch fails with an unknown error. Such a kernel is launched from a new copy of its library.
// The linker sends the back end's registrations and launches through here.
#include <atomic>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "common.cuh"

namespace {

struct Origin {
    const void* image;
    const char* name;
    cudaKernel_t copy = nullptr;
};

std::mutex mutex;
const void* image_being_registered = nullptr;
std::atomic<bool> any_is_copied = false;

// By the host's symbol, and by the runtime's handle. Kernels are registered before this file's statics are made.
std::unordered_map<const void*, Origin>& origins() {
    static std::unordered_map<const void*, Origin> made;
    return made;
}

void allow_shared_memory(cudaKernel_t kernel, size_t bytes) {
    CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(bytes)));
}

void load_again(const void* kernel, size_t shared) {
    const std::lock_guard lock(mutex);
    Origin& origin = origins().at(kernel);
    cudaLibrary_t library = nullptr;
    CUDA_CHECK(cudaLibraryLoadData(&library, origin.image, nullptr, nullptr, 0, nullptr, nullptr, 0));
    std::unique_ptr<CUlib_st, decltype(&cudaLibraryUnload)> unless_loaded(library, cudaLibraryUnload);
    cudaKernel_t copy = nullptr;
    CUDA_CHECK(cudaLibraryGetKernel(&copy, library, origin.name));
    allow_shared_memory(copy, shared);
    (void)unless_loaded.release();
    origin.copy = copy;
    any_is_copied = true;
    GGML_LOG_WARN("loaded a kernel again, for which the card had been too full: %s\n", origin.name);
}

const void* usable(const void* kernel, size_t shared) {
    if (!any_is_copied) return kernel;
    const std::lock_guard lock(mutex);
    const cudaKernel_t copy = origins().at(kernel).copy;
    if (copy) allow_shared_memory(copy, shared);
    return copy ? copy : kernel;
}

template <class Launch>
cudaError_t launch_or_reload(const void* kernel, size_t shared, Launch launch) {
    const cudaError_t earlier = cudaPeekAtLastError(), status = launch(usable(kernel, shared));
    if (status != cudaErrorUnknown || earlier != cudaSuccess) return status;
    (void)cudaGetLastError();
    load_again(kernel, shared);
    return launch(usable(kernel, shared));
}

}  // namespace

extern "C" {
void** __real___cudaRegisterFatBinary(void*);
void __real___cudaRegisterFunction(void**, const char*, char*, const char*, int, uint3*, uint3*, dim3*, dim3*, int*);
cudaError_t __real___cudaGetKernel(cudaKernel_t*, const void*);
cudaError_t __real___cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);
cudaError_t __real_cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**);
cudaError_t __real_cudaLaunchCooperativeKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t);

void** __wrap___cudaRegisterFatBinary(void* wrapper) {
    image_being_registered = wrapper;
    return __real___cudaRegisterFatBinary(wrapper);
}

void __wrap___cudaRegisterFunction(void** image, const char* symbol, char* function, const char* name, int threads,
                                   uint3* thread, uint3* block, dim3* block_size, dim3* grid_size, int* warp_size) {
    origins().emplace(symbol, Origin{image_being_registered, name});
    __real___cudaRegisterFunction(image, symbol, function, name, threads, thread, block, block_size, grid_size,
                                  warp_size);
}

cudaError_t __wrap___cudaGetKernel(cudaKernel_t* handle, const void* symbol) {
    const cudaError_t status = __real___cudaGetKernel(handle, symbol);
    const std::lock_guard lock(mutex);
    origins().emplace(*handle, origins().at(symbol));
    return status;
}

cudaError_t __wrap___cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** arguments, size_t shared,
                                      cudaStream_t stream) {
    return launch_or_reload(handle, shared, [=](const void* kernel) {
        return __real___cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
    });
}

cudaError_t __wrap_cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* symbol, void** arguments) {
    return launch_or_reload(symbol, config->dynamicSmemBytes,
                            [=](const void* kernel) { return __real_cudaLaunchKernelExC(config, kernel, arguments); });
}

cudaError_t __wrap_cudaLaunchCooperativeKernel(const void* symbol, dim3 grid, dim3 block, void** arguments,
                                               size_t shared, cudaStream_t stream) {
    return launch_or_reload(symbol, shared, [=](const void* kernel) {
        return __real_cudaLaunchCooperativeKernel(kernel, grid, block, arguments, shared, stream);
    });
}
}
