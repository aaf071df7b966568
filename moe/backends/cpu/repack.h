// Upstream's interleaved weight layouts for the CPU, applied to each part as it arrives in a host slot.
#pragma once

#include "ggml-cpp.h"

namespace moe {

// A buffer that selects the repacked kernels for the tensors placed in it, or null where the CPU has none.
ggml_backend_buffer_ptr make_repack_buffer();

// Moves a placeholder into that buffer, if there is a kernel for its type and shape.
bool use_repacked_kernel(ggml_tensor* placeholder, ggml_backend_buffer_t buffer);

// Rewrites one expert's part of such a placeholder, in place. Any thread may call it.
void repack_part(const ggml_tensor& placeholder, uint8_t* data);

}  // namespace moe
