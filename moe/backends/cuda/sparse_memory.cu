// include/sparse_memory.h, on the driver's virtual memory.
#include "backends/cuda/real_card.h"

struct ggml_sparse_range {
    int card;
    CUdeviceptr base;
    size_t bytes;
};

namespace moe::cuda {
namespace {

int card_of(ggml_backend_dev_t device) {
    return device_of(ggml_backend_dev_buffer_type(device));
}

// Any thread may come here, and the driver's own calls do not give it a context.
bool enter(int card) {
    return cudaSetDevice(card) == cudaSuccess;
}

CUmemAllocationProp memory_of(int card) {
    CUmemAllocationProp kind = {};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind.location.id = card;
    return kind;
}

size_t piece_bytes(ggml_backend_dev_t device) {
    const ggml_cuda_device_info& all = ggml_cuda_info();
    for (int i = 0; i < all.device_count; ++i) {
        if (all.devices[i].physical_device == card_of(device) && all.devices[i].vmm)
            return all.devices[i].vmm_granularity;
    }
    return 0;
}

bool make_piece(ggml_backend_dev_t device, size_t bytes, uint64_t* piece) {
    const CUmemAllocationProp kind = memory_of(card_of(device));
    CUmemGenericAllocationHandle made;
    if (!enter(kind.location.id) || cuMemCreate(&made, bytes, &kind, 0) != CUDA_SUCCESS) return false;
    *piece = made;
    return true;
}

ggml_sparse_range* reserve(ggml_backend_dev_t device, size_t bytes, void** base) {
    CUdeviceptr start;
    if (!enter(card_of(device)) || cuMemAddressReserve(&start, bytes, 0, 0, 0) != CUDA_SUCCESS) return nullptr;
    *base = reinterpret_cast<void*>(start);
    return new ggml_sparse_range{card_of(device), start, bytes};
}

void release(ggml_sparse_range* range) {
    if (enter(range->card)) cuMemAddressFree(range->base, range->bytes);
    delete range;
}

bool map(ggml_sparse_range* range, size_t offset, const uint64_t* pieces, size_t count, size_t each) {
    if (!enter(range->card)) return false;
    const CUdeviceptr start = range->base + offset;
    size_t mapped = 0;
    while (mapped < count && cuMemMap(start + mapped * each, each, 0, pieces[mapped], 0) == CUDA_SUCCESS) ++mapped;
    const CUmemAccessDesc access = {memory_of(range->card).location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    if (mapped == count && cuMemSetAccess(start, count * each, &access, 1) == CUDA_SUCCESS &&
        cuMemsetD8Async(start, 0, count * each, CU_STREAM_PER_THREAD) == CUDA_SUCCESS &&
        cuStreamSynchronize(CU_STREAM_PER_THREAD) == CUDA_SUCCESS)
        return true;
    if (mapped) cuMemUnmap(start, mapped * each);
    return false;
}

void unmap(ggml_sparse_range* range, size_t offset, size_t bytes) {
    if (!enter(range->card)) return;
    cuCtxSynchronize();
    cuMemUnmap(range->base + offset, bytes);
}

}  // namespace

const ggml_sparse_calls kSparseCalls = {
    piece_bytes, make_piece, [](uint64_t piece) { cuMemRelease(piece); }, reserve, release, map, unmap,
};

}  // namespace moe::cuda
