// Runs part of the graph that a scheduler has allocated. Plain C.
//
// A *cut* is a node: the graph is parted just before it, in the order in which the backends run it.
#pragma once

#include "ggml-backend.h"

#ifdef __cplusplus
extern "C" {
#endif

// Every node in that order, with the scheduler's own copies between backends.
GGML_API struct ggml_cgraph* ggml_backend_sched_order(ggml_backend_sched_t);
// Visits the tensors whose bytes are made before the cut and needed after it, other than copies of the graph's inputs.
GGML_API void ggml_backend_sched_each_live(ggml_backend_sched_t, const struct ggml_tensor* cut,
                                           void (*visit)(struct ggml_tensor*, void* data), void* data);
// Makes those copies. Call it once the inputs are set, and before putting the live tensors back.
GGML_API void ggml_backend_sched_copy_inputs_before(ggml_backend_sched_t, const struct ggml_tensor* cut);
// While `compute` runs, the graph is only what lies between two cuts. NULL is its start, or its end.
GGML_API enum ggml_status ggml_backend_sched_with_range(ggml_backend_sched_t, const struct ggml_tensor* from,
                                                        const struct ggml_tensor* to,
                                                        enum ggml_status (*compute)(void* data), void* data);

#ifdef __cplusplus
}
#endif
