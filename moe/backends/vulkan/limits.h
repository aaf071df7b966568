// What holds for every Vulkan device. It needs no Vulkan, so a build without it can plan for another machine's GPU.
#pragma once

#include "include/device_traits.h"

namespace moe::vulkan {

constexpr const char* kName = "Vulkan";
constexpr uint64_t kBindingAlignment = 256;  // the most that a driver may ask of an offset

inline ggml_device_traits common_traits(ggml_backend_dev_t device) {
    ggml_device_traits traits = ggml_usual_device_traits(device);
    traits.max_tensor_bytes = uint64_t(2047) << 20;  // past 2 GiB, some drivers get other kernels
    traits.max_tensor_weights = UINT32_MAX;          // the shaders index with 32 bits
    traits.binding_alignment = kBindingAlignment;
    return traits;
}

}  // namespace moe::vulkan
