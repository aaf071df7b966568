// The parts of the CUDA back end that call the runtime.
#pragma once

#include "backends/cuda/card.h"
#include "common.cuh"
#include "include/copy_queue.h"
#include "include/device_traits.h"
#include "include/kernel_copy.h"
#include "include/sparse_memory.h"

namespace moe::cuda {

// The runtime's number for the card.
int device_of(ggml_backend_buffer_type_t type);

std::unique_ptr<Card> open_card(ggml_backend_cuda_context& context);

int bus_divisor();

extern const ggml_copy_calls kCopyCalls;
extern const ggml_sparse_calls kSparseCalls;

ggml_device_traits traits(ggml_backend_dev_t device);

bool kernel_copy(ggml_backend_t backend, void* to, const void* from, size_t row_bytes, size_t rows, size_t stride);

size_t hold(ggml_backend_t backend, size_t bytes);
// Gives up as much of what is held as is about to be allocated. False if that is nothing.
bool make_room(int card, size_t bytes);
void make_room_for_driver(const ggml_backend_cuda_context& context);
void release_held(const ggml_backend_cuda_context& context);

}  // namespace moe::cuda
