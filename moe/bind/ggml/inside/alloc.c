// Upstream's ggml-alloc.c, and alloc.h, which needs the allocator's private types.
#include "bind/ggml/inside/alloc.h"

#include <ggml-alloc.c>

// As bind/upstream_size.h does for C++.
_Static_assert(sizeof(void*) != 8 || sizeof(struct ggml_gallocr) == 96,
               "ggml_gallocr has changed: a ggml_placement must hold all that belongs to one graph");

struct ggml_placement ggml_gallocr_exchange_placement(ggml_gallocr_t allocator, struct ggml_placement given) {
    const struct ggml_placement had = {allocator->node_allocs, allocator->leaf_allocs, allocator->n_nodes,
                                       allocator->n_leafs};
    allocator->node_allocs = given.nodes;
    allocator->leaf_allocs = given.leaves;
    allocator->n_nodes = given.node_count;
    allocator->n_leafs = given.leaf_count;
    return had;
}
