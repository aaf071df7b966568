// The contract between a streamed weight tensor and the backend that multiplies by it. Plain C.
//
// A streamed tensor has a weight's shape and device, and no data. The graph is therefore the resident
// model's own, with the same splits, fusions and allocation. When a backend reaches a MUL_MAT_ID on
// one, it hands the ids over, gets pinned slots back and runs its usual kernel on those.
#pragma once

#include "ggml-backend.h"

// On a leaf: a streamed weight. On a GGML_OP_CUSTOM node: the substituting top-k, whose sources are
// the selection scores, the probabilities and, optionally, the predictor's input.
#define GGML_TENSOR_FLAG_STREAMED (1 << 30)
// The stream's handle is the last of op_params, past anything that ggml keeps there.
#define GGML_EXPERT_STREAM_AT (GGML_MAX_OP_PARAMS / sizeof(int32_t) - 1)

// Host copies of a node's sources.
struct ggml_expert_route {
    int32_t top_k, tokens;
    const void* ids;  // null asks for a choice from the scores
    size_t ids_stride;
    const float *scores, *probabilities;  // [tokens][experts]
    const float* input;                   // for the predictor, or null
    uint64_t waited_ns;                   // for a GPU to send these
    bool cpu_helps;                       // each of the layer's matmuls will do the CPU's share
};

// A GPU's slots for one part. Slot n lies in binding n / each, a tensor whose third dimension counts slots.
struct ggml_expert_bank {
    const struct ggml_tensor* bindings;
    int32_t each;
    int32_t slots;  // that a matmul can count on
};

struct ggml_expert_stream;

// Multiplies by some rows of one part of the `position`th expert in the CPU's share. Several threads call it at once.
typedef void (*ggml_expert_tile)(void* context, int32_t position, int32_t part, const void* weights, int32_t first_row,
                                 int32_t rows);

// No call fails: after an error every id is -1, and the batch's status reports it.
// Only `lease` and `expert` may be called by several threads.
struct ggml_expert_calls {
    // True if these ids have yet to be handed over. A layer's matmuls share one hand-over.
    bool (*claim)(struct ggml_expert_stream*, const struct ggml_tensor* ids);
    // The tensor that the predictor wants a copy of, or null.
    const struct ggml_tensor* (*input)(struct ggml_expert_stream*, const struct ggml_tensor* node);
    // Takes the route. Without ids it chooses them, into `chosen`.
    void (*route)(struct ggml_expert_stream*, const struct ggml_expert_route*, int32_t* chosen);
    // More than 1 if the bank is too small for the route. Finish with each pass before taking the next.
    int32_t (*passes)(struct ggml_expert_stream*);
    // Work that can wait until the matmul is under way: scoring and reading ahead.
    void (*look_ahead)(struct ggml_expert_stream*);

    // Host slots. Pins a pass and starts its reads. Returns the ids, [tokens][top_k], with -1 where a row is to be
    // zero.
    const int32_t* (*pin)(struct ggml_expert_stream*, int32_t pass);
    // The pinned experts, in the order in which they will be ready.
    const int32_t* (*lease)(struct ggml_expert_stream*, int32_t* count);
    // Waits for this tensor's part of one of them.
    const void* (*expert)(struct ggml_expert_stream*, int32_t position);

    // GPU slots. Unless this is negative the layer needs no hand-over: its experts lie in order from that slot,
    // in one binding.
    int32_t (*home)(struct ggml_expert_stream*);
    // The same, and if so it counts the route as served.
    int32_t (*skip_route)(struct ggml_expert_stream*, const struct ggml_tensor* ids);
    // Pins a pass, waits for its parts before `parts` and writes each id's slot in the bank, or -1. With several
    // passes those start at this tensor's. True if the other parts have arrived too. With one pass, `parts` may be 0.
    bool (*remap)(struct ggml_expert_stream*, int32_t pass, int32_t parts, int32_t* slots);
    // Whether this layer has had to wait for a drive lately.
    bool (*stalls)(struct ggml_expert_stream*);
    // Fails the batch, for a cause of the backend's own.
    void (*fail)(struct ggml_expert_stream*, const char* message);

    // The CPU's share of a GPU's matmul by the parts [first, end): the experts to which `remap` will give no slot.
    const int32_t* (*cpu_share)(struct ggml_expert_stream*, int32_t first, int32_t end, int32_t* count);
    // Before `remap`, if there are any.
    void (*start_cpu_share)(struct ggml_expert_stream*, ggml_expert_tile, void* context);
    // After the GPU's kernel is queued, even if there are none. No tile runs after it. False if some were left out.
    bool (*finish_cpu_share)(struct ggml_expert_stream*);
};

struct ggml_expert_stream {
    const struct ggml_expert_calls* call;
    void* owner;
    int32_t layer, part, parts;
    const struct ggml_expert_bank* bank;  // null for slots in RAM
    uint32_t handle;                      // 0 until it is registered
    // From cpu_twin.h: the largest batch in which the CPU may compute all of this layer's parts, and this one's order.
    int32_t twin_tokens, twin_order;
};

#ifdef __cplusplus
extern "C" {
#endif
// A tensor names its stream by a handle, so a copy that outlives the stream, or reaches another process, holds no
// address. Registering fails if 65,536 are in use, and finding gives null for a handle that is not.
GGML_API bool ggml_expert_stream_register(struct ggml_expert_stream*);
GGML_API void ggml_expert_stream_unregister(struct ggml_expert_stream*);
GGML_API struct ggml_expert_stream* ggml_expert_stream_find(uint32_t handle);
// A digest of these headers and of upstream's version, for a backend that is installed by itself to compare.
GGML_API const char* ggml_expert_stream_contract(void);
#ifdef __cplusplus
}
#endif

static inline struct ggml_expert_stream* ggml_expert_stream_of(const struct ggml_tensor* tensor) {
    if (!tensor || !(tensor->flags & GGML_TENSOR_FLAG_STREAMED)) return NULL;
    struct ggml_expert_stream* stream = ggml_expert_stream_find((uint32_t)tensor->op_params[GGML_EXPERT_STREAM_AT]);
    if (!stream) GGML_ABORT("%s is streamed, but not by this process", tensor->name);
    return stream;
}

static inline void ggml_expert_stream_attach(struct ggml_tensor* tensor, const struct ggml_expert_stream* stream) {
    tensor->flags |= GGML_TENSOR_FLAG_STREAMED;
    tensor->op_params[GGML_EXPERT_STREAM_AT] = (int32_t)stream->handle;
}
