// What the patched Vulkan backend calls. Included after ggml-vulkan-common.h.
#pragma once

#include "include/copy_queue.h"
#include "include/expert_stream.h"

// Records a MUL_MAT_ID on a streamed tensor.
void ggml_vk_stream_mul_mat_id(ggml_backend_vk_context* ctx, vk_context& commands, const ggml_cgraph* graph, int index);
// Records the substituting top-k.
void ggml_vk_stream_choose(ggml_backend_vk_context* ctx, vk_context& commands, ggml_tensor* node);
// False where the fused kernel would take a slot for an expert's id, or where the matmul runs in passes.
// The separate ops give the same bits.
bool ggml_vk_stream_can_fuse(const ggml_tensor* node, ggml_op next);
// True while submitting early would only stall recording: the next hand-over submits soon enough.
bool ggml_vk_stream_holds_submit(const ggml_backend_vk_context* ctx);
extern const ggml_copy_calls ggml_vk_copy_calls;

inline vk_buffer& ggml_vk_memory_of(const ggml_tensor* tensor) {
    return static_cast<ggml_backend_vk_buffer_context*>(tensor->buffer->context)->dev_buffer;
}
