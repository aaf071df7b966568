// Runs part of the graph that a scheduler has allocated, and keeps that graph for later. Plain C.
//
// A *cut* is a node: the graph is parted just before it, in the order in which the backends run it. A *place* is an
// index in that order.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// Every node in that order, with the scheduler's own copies between backends.
GGML_API struct ggml_cgraph* ggml_backend_sched_order(ggml_backend_sched_t);
// The first place after a cut. Copies for a backend that starts there come after it.
GGML_API int ggml_backend_sched_place(ggml_backend_sched_t, const struct ggml_tensor* cut);

struct ggml_sched_copy {
    struct ggml_tensor *source, *copy;
    bool opens;  // it is made before its backend has run anything
};
GGML_API void ggml_backend_sched_each_copy(ggml_backend_sched_t, void (*visit)(struct ggml_sched_copy, void* data),
                                           void* data);
// The caller makes this tensor's copies itself.
GGML_API void ggml_backend_sched_skip_copies(ggml_backend_sched_t, struct ggml_tensor* source);

// While `compute` runs, the graph is only what lies between two cuts. NULL is its start, or its end.
GGML_API enum ggml_status ggml_backend_sched_with_range(ggml_backend_sched_t, const struct ggml_tensor* from,
                                                        const struct ggml_tensor* to,
                                                        enum ggml_status (*compute)(void* data), void* data);

// A copy of the allocated graph, with the same addresses. It is good for as long as the compute buffers stay.
struct ggml_sched_snapshot;
GGML_API struct ggml_sched_snapshot* ggml_backend_sched_snapshot(ggml_backend_sched_t);
// Exchanges it for the scheduler's graph. Swap back before the scheduler is given another.
GGML_API void ggml_backend_sched_swap(ggml_backend_sched_t, struct ggml_sched_snapshot*);
GGML_API void ggml_sched_snapshot_free(struct ggml_sched_snapshot*);

// Where a graph's tensors lie depends on the graphs before it, and a back end's fusions may depend on that. Those that
// `others` runs are placed as if none came before them, and later ones as if they had not run. It must not throw.
// False if the compute buffers were replaced meanwhile, so that no snapshot is good any more.
GGML_API bool ggml_backend_sched_apart(ggml_backend_sched_t, void (*others)(void* data), void* data);

#ifdef __cplusplus
}
#endif
