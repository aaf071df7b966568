// What the patched Vulkan backend calls.
#pragma once

#include "ggml-vulkan-common.h"
#include "include/copy_queue.h"
#include "include/device_traits.h"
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

// Whether the family is one of copy engines, with a second queue.
inline bool ggml_vk_can_copy_both_ways(const vk::QueueFamilyProperties& family) {
    using Can = vk::QueueFlagBits;
    return (family.queueFlags & (Can::eTransfer | Can::eCompute | Can::eGraphics)) == vk::QueueFlags(Can::eTransfer) &&
           family.queueCount > 1;
}
// Asks for that queue, as the device is created.
inline void ggml_vk_stream_add_queue(vk::DeviceQueueCreateInfo& last,
                                     const std::vector<vk::QueueFamilyProperties>& all) {
    static const float priorities[] = {1, 1};
    if (ggml_vk_can_copy_both_ways(all[last.queueFamilyIndex])) last.setQueueCount(2).setPQueuePriorities(priorities);
}

extern const ggml_copy_calls ggml_vk_copy_calls;
ggml_device_traits ggml_vk_device_traits(ggml_backend_dev_t device);
// Upstream's registry, which then also gives those two by their exported names.
template <const ggml_backend_reg_i& upstream>
ggml_backend_reg_i ggml_vk_stream_with_exports() {
    ggml_backend_reg_i calls = upstream;
    calls.get_proc_address = [](ggml_backend_reg_t registry, const char* name) -> void* {
        if (strcmp(name, GGML_BACKEND_COPY_CALLS) == 0) return const_cast<ggml_copy_calls*>(&ggml_vk_copy_calls);
        if (strcmp(name, GGML_BACKEND_DEVICE_TRAITS) == 0) return reinterpret_cast<void*>(ggml_vk_device_traits);
        return upstream.get_proc_address(registry, name);
    };
    return calls;
}

// Neither a fence nor a semaphore does this.
inline void ggml_vk_show_copies_to_host(vk::CommandBuffer commands) {
    const vk::MemoryBarrier to_host{vk::AccessFlagBits::eTransferWrite, vk::AccessFlagBits::eHostRead};
    commands.pipelineBarrier(vk::PipelineStageFlagBits::eTransfer, vk::PipelineStageFlagBits::eHost, {}, {to_host}, {},
                             {});
}

inline vk_buffer& ggml_vk_memory_of(ggml_backend_buffer_t buffer) {
    return static_cast<ggml_backend_vk_buffer_context*>(buffer->context)->dev_buffer;
}
inline vk_buffer& ggml_vk_memory_of(const ggml_tensor* tensor) {
    return ggml_vk_memory_of(tensor->buffer);
}
