// What a GPU backend that understands streamed tensors offers for filling their slots. Plain C.
#pragma once

#include "ggml-backend.h"

struct ggml_copy {
    const struct ggml_tensor* tensor;
    size_t offset, bytes;
    void* host;  // in memory from `allocate`, or given to `pin`
};

// Copies that run beside the graph's own commands, each call's after the previous call's. Any thread may use one.
struct ggml_copy_queue;

struct ggml_copy_calls {
    // The host's view of a tensor, or null if its memory is not mapped.
    void* (*mapped_data)(const struct ggml_tensor*);

    // On this tensor's device. These return null, 0 or false on failure.
    struct ggml_copy_queue* (*open)(const struct ggml_tensor*);
    // Pinned RAM, which lives until it is released, or as long as the queue.
    void* (*allocate)(struct ggml_copy_queue*, size_t bytes);
    void (*release)(struct ggml_copy_queue*, void* memory);
    // Returns a ticket to wait for.
    uint64_t (*submit)(struct ggml_copy_queue*, const struct ggml_copy*, size_t count, bool to_device);
    bool (*wait)(struct ggml_copy_queue*, uint64_t ticket);
    void (*close)(struct ggml_copy_queue*);
    // Pins the caller's own memory, until the queue is closed. Null where that cannot be done.
    bool (*pin)(struct ggml_copy_queue*, void* memory, size_t bytes);
    // For that call's own copies, where the two ways run apart. The first does not wait. Null where they do not.
    bool (*has_landed)(struct ggml_copy_queue*, uint64_t ticket);
    bool (*wait_for_own)(struct ggml_copy_queue*, uint64_t ticket);
};

// The name under which the backend exports its `const struct ggml_copy_calls`.
#define GGML_BACKEND_COPY_CALLS "ggml_backend_copy_calls"
