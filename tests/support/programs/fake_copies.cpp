// The CUDA copy queue on fake_runtime/, as Linux has it and as WSL2 does. It prints the calls that each one took.
#include <numeric>

#include "backends/cuda/copy_queue.cu"
#include "ggml-cpp.h"

int main() {
    constexpr size_t kBytes = 4096;
    const ggml_copy_calls& calls = moe::cuda::kCopyCalls;
    const ggml_context_ptr context(ggml_init({ggml_tensor_overhead(), nullptr, true}));
    const ggml_tensor* const slots = ggml_new_tensor_1d(context.get(), GGML_TYPE_I8, 2 * kBytes);
    const ggml_backend_buffer_ptr memory(
        ggml_backend_alloc_ctx_tensors_from_buft(context.get(), ggml_backend_cpu_buffer_type()));
    for (const bool is_wsl : {false, true}) {
        runtime = {!is_wsl, 4 * kBytes};
        ggml_copy_queue* const queue = calls.open(slots);
        GGML_ASSERT(queue && !calls.allocate(queue, 8 * kBytes));
        auto* const sent = static_cast<uint8_t*>(calls.allocate(queue, 4 * kBytes));
        uint8_t* const back = sent + 2 * kBytes;
        std::iota(sent, back, 1 + is_wsl);
        const ggml_copy up[] = {{slots, 0, kBytes, sent}, {slots, kBytes, kBytes, sent + kBytes}},
                        down = {slots, 0, 2 * kBytes, back};
        GGML_ASSERT(calls.submit(queue, up, 2, true));
        const uint64_t ticket = calls.submit(queue, &down, 1, false);
        GGML_ASSERT(ticket && calls.wait(queue, ticket) && memcmp(sent, back, 2 * kBytes) == 0);
        calls.close(queue);
        printf("%s: %d batches, %d single copies\n", is_wsl ? "WSL2" : "Linux", runtime.batches, runtime.single_copies);
    }
}
