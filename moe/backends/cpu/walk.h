// Steps the CPU's MUL_MAT_ID through its experts. Included by ggml-cpu, after ggml_barrier is declared.
//
// The kernel takes one expert at a time and their results are independent, so a streamed tensor can
// offer the hits first and wait for each miss only when its turn comes.
#pragma once

#include <string.h>

#include "include/expert_stream.h"

struct ggml_expert_walk {
    const struct ggml_compute_params* params;
    struct ggml_tensor* node;  // what to give kernels that find the expert themselves
    const char* data;          // the current expert's weights

    struct ggml_expert_stream* stream;
    int32_t pass, position;
    struct ggml_tensor one_expert_node, one_expert;
};

static inline void ggml_expert_walk_pin(struct ggml_expert_stream* stream, struct ggml_tensor* node, int32_t pass) {
    const int32_t* ids = stream->call->pin(stream, pass);
    for (int64_t token = 0; token < node->ne[2]; ++token) {
        for (int64_t rank = 0; rank < node->ne[1]; ++rank) {
            if (*ids++ < 0) memset((char*)node->data + rank * node->nb[1] + token * node->nb[2], 0, node->nb[1]);
        }
    }
}

// Every thread calls this, before a barrier.
static inline void ggml_expert_walk_start(struct ggml_expert_walk* walk, const struct ggml_compute_params* params,
                                          struct ggml_tensor* node) {
    struct ggml_expert_stream* stream = ggml_expert_stream_of(node->src[0]);
    walk->params = params;
    walk->node = node;
    walk->stream = stream;
    walk->pass = 0;
    walk->position = -1;
    if (!stream) return;

    walk->one_expert = *node->src[0];
    walk->one_expert.nb[2] = 0;
    walk->one_expert_node = *node;
    walk->one_expert_node.src[0] = &walk->one_expert;
    walk->node = &walk->one_expert_node;
    if (params->ith != 0) return;

    const struct ggml_tensor* ids = node->src[2];
    if (stream->call->claim(stream, ids)) {
        const struct ggml_tensor* input = stream->call->input(stream, node);
        const struct ggml_expert_route route = {(int32_t)ids->ne[0],
                                                (int32_t)ids->ne[1],
                                                ids->data,
                                                ids->nb[1],
                                                NULL,
                                                NULL,
                                                input ? (const float*)input->data : NULL,
                                                0,
                                                false};
        stream->call->route(stream, &route, NULL);
    }
    ggml_expert_walk_pin(stream, node, 0);
}

// The next expert, or -1. All threads see the same order.
static inline int ggml_expert_walk_next(struct ggml_expert_walk* walk) {
    struct ggml_expert_stream* stream = walk->stream;
    const struct ggml_tensor* weights = walk->node->src[0];
    if (!stream) {
        walk->data = (const char*)weights->data + ++walk->position * weights->nb[2];
        return walk->position < weights->ne[2] ? walk->position : -1;
    }
    // The other threads are already computing, and take over this one's chunks.
    if (walk->position < 0 && walk->params->ith == 0) stream->call->look_ahead(stream);
    for (;;) {
        int32_t count;
        const int32_t* experts = stream->call->lease(stream, &count);
        if (++walk->position < count) {
            walk->data = (const char*)stream->call->expert(stream, walk->position);
            memcpy(&walk->one_expert.data, &walk->data, sizeof walk->data);
            return experts[walk->position];
        }
        if (++walk->pass >= stream->call->passes(stream)) return -1;
        ggml_barrier(walk->params->threadpool);
        if (walk->params->ith == 0) ggml_expert_walk_pin(stream, walk->node, walk->pass);
        ggml_barrier(walk->params->threadpool);
        walk->position = -1;
    }
}
