// The parts of the CUDA back end that call the runtime.
#pragma once

#include "backends/cuda/card.h"
#include "common.cuh"
#include "include/device_traits.h"

namespace moe::cuda {

std::unique_ptr<Card> open_card(ggml_backend_cuda_context& context);

extern const ggml_copy_calls kCopyCalls;
// Holds the stream back until the ticket is done.
void follow_copies(cudaStream_t stream, ggml_copy_queue* queue, uint64_t ticket);

ggml_device_traits traits(ggml_backend_dev_t device);

}  // namespace moe::cuda
