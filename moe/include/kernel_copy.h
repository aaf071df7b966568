// A card's copy engines take their work in turn, so a small copy would wait behind the experts' uploads. A back end
// may copy with a kernel instead. Plain C.
#pragma once

#include "ggml-backend.h"

// In order with the back end's graphs. Each side is its own memory or pinned RAM, and `to` gets the rows without gaps.
// False if it cannot reach that memory, and then it has done nothing.
typedef bool (*ggml_backend_kernel_copy_t)(ggml_backend_t, void* to, const void* from, size_t row_bytes, size_t rows,
                                           size_t from_stride);
// The name under which a back end exports that function.
#define GGML_BACKEND_KERNEL_COPY "ggml_backend_kernel_copy"
