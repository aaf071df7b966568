// A back end whose addresses need not have memory can move pieces of it from one buffer to another. Plain C.
#pragma once

#include "ggml-backend.h"

// Addresses on a device.
struct ggml_sparse_range;

// Those that return something give 0, null or false on failure. Any thread may call them, but not while it runs a
// graph.
struct ggml_sparse_calls {
    // Every size and offset below is a multiple of this.
    size_t (*piece_bytes)(ggml_backend_dev_t);
    bool (*make_piece)(ggml_backend_dev_t, size_t bytes, uint64_t* piece);
    void (*free_piece)(uint64_t piece);

    struct ggml_sparse_range* (*reserve)(ggml_backend_dev_t, size_t bytes, void** base);
    void (*release)(struct ggml_sparse_range*);
    // Puts pieces of `each` bytes side by side. They then read as zeros.
    bool (*map)(struct ggml_sparse_range*, size_t offset, const uint64_t* pieces, size_t count, size_t each);
    // Waits for whatever the device has been given.
    void (*unmap)(struct ggml_sparse_range*, size_t offset, size_t bytes);
};

// The name under which a back end exports its `const struct ggml_sparse_calls`.
#define GGML_BACKEND_SPARSE_CALLS "ggml_backend_sparse_calls"
