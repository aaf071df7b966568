// include/ballast.h. Its pieces are never mapped, so giving one up waits for no stream and disturbs no capture.
#include <chrono>
#include <list>
#include <mutex>

#include "backends/cuda/real_card.h"
#include "ggml-backend-impl.h"

namespace moe::cuda {
namespace {

constexpr size_t kPieceBytes = 32 << 20;
constexpr size_t kForDriver = 192 << 20;  // kernels that load at their first use, their stacks, and captured graphs
constexpr auto kLookEvery = std::chrono::milliseconds(20);

struct Piece {
    const ggml_backend_cuda_context* holder;
    int card;
    CUmemGenericAllocationHandle memory;
};
std::mutex mutex;
std::list<Piece> pieces;
size_t given_ahead[GGML_CUDA_MAX_DEVICES];  // of the last piece, beyond what was asked
std::chrono::steady_clock::time_point next_look[GGML_CUDA_MAX_DEVICES];

int card_of(const ggml_backend_cuda_context& context) {
    return ggml_cuda_info().devices[context.device].physical_device;
}

template <class Wanted>
void release(Wanted wanted) {
    pieces.remove_if([&](const Piece& piece) { return wanted(piece) && (cuMemRelease(piece.memory), true); });
}

}  // namespace

size_t hold(ggml_backend_t backend, size_t bytes) {
    auto& context = *static_cast<ggml_backend_cuda_context*>(backend->context);
    if (!ggml_cuda_info().devices[context.device].vmm) return 0;
    ggml_cuda_set_device(context.device);
    size_t free = 0, total = 0, held = 0;
    CUDA_CHECK(cudaMemGetInfo(&free, &total));
    if (free > kForDriver) context.cublas_handle();
    CUmemAllocationProp kind = {};
    kind.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    kind.location.id = card_of(context);
    const std::lock_guard lock(mutex);
    for (CUmemGenericAllocationHandle memory; held < bytes; held += kPieceBytes) {
        if (cuMemCreate(&memory, kPieceBytes, &kind, 0) != CUDA_SUCCESS) break;
        pieces.push_back({&context, kind.location.id, memory});
    }
    return held;
}

bool make_room(int card, size_t bytes) {
    const std::lock_guard lock(mutex);
    const size_t before = pieces.size();
    size_t& given = given_ahead[card];
    release([&](const Piece& piece) { return piece.card == card && given < bytes && (given += kPieceBytes); });
    given -= std::min(given, bytes);
    return pieces.size() < before;
}

// What the driver allocates cannot be seen coming.
void make_room_for_driver(const ggml_backend_cuda_context& context) {
    const int card = card_of(context);
    const auto now = std::chrono::steady_clock::now();
    const std::lock_guard lock(mutex);
    if (pieces.empty() || now < next_look[card]) return;
    next_look[card] = now + kLookEvery;
    size_t free = 0, total = 0;
    if (cudaMemGetInfo(&free, &total) != cudaSuccess) return;
    release([&](const Piece& piece) { return piece.card == card && free < kForDriver && (free += kPieceBytes); });
}

void release_held(const ggml_backend_cuda_context& context) {
    const std::lock_guard lock(mutex);
    release([&](const Piece& piece) { return piece.holder == &context; });
}

}  // namespace moe::cuda
