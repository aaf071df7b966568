// What backend.cpp needs of the allocator's private state. Plain C.
#pragma once

#include "ggml-alloc.h"

#ifdef __cplusplus
extern "C" {
#endif

// Where the allocator has put the tensors of its last graph. The next one gets the same places if it fits them.
struct ggml_placement {
    void *nodes, *leaves;
    int node_count, leaf_count;
};

// Returns the one that it had, whose arrays are then the caller's to free(). With an empty one it starts afresh.
struct ggml_placement ggml_gallocr_exchange_placement(ggml_gallocr_t, struct ggml_placement);

#ifdef __cplusplus
}
#endif
