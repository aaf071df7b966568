// include/device_traits.h. Compiled into the Vulkan backend.
#include <cstring>

#include "backends/vulkan/hooks.h"
#include "backends/vulkan/limits.h"
#include "platform/gpu_memory.h"
#include "platform/platform.h"

ggml_device_traits ggml_vk_device_traits(ggml_backend_dev_t device) {
    constexpr uint64_t kSharedMargin = uint64_t(2) << 30;
    ggml_device_traits traits = moe::vulkan::common_traits(device);
    // Upstream's setting, for a driver that fails at large allocations.
    const moe::Variables variables = moe::process_variables();
    if (const char* block = variables("GGML_VK_SUBALLOCATION_BLOCK_SIZE"))
        traits.max_tensor_bytes = std::clamp<uint64_t>(strtoull(block, nullptr, 10), 1 << 20, traits.max_tensor_bytes);
    ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(device, &properties);
    const size_t number = static_cast<ggml_backend_vk_device_context*>(device->context)->device;
    const vk::PhysicalDevice physical =
        vk_instance.instance.enumeratePhysicalDevices()[vk_instance.device_indices[number]];
    const auto described = physical.getProperties2<vk::PhysicalDeviceProperties2, vk::PhysicalDeviceIDProperties>();
    const auto& identity = described.get<vk::PhysicalDeviceIDProperties>();
    traits.driver_version = described.get<vk::PhysicalDeviceProperties2>().properties.driverVersion;
    // Upstream takes the first family that can only copy.
    const std::vector<vk::QueueFamilyProperties> families = physical.getQueueFamilyProperties();
    traits.duplex = !traits.unified && std::any_of(families.begin(), families.end(), ggml_vk_can_copy_both_ways);

    const uint8_t* const luid = identity.deviceLUIDValid ? identity.deviceLUID.data() : nullptr;
    if (const auto pools = moe::gpu_pools({properties.device_id, luid})) {
        traits.watchdog = true;
        traits.carve_out_bytes = traits.unified ? pools->own_free : 0;
        // Pinned memory comes from the shared pool, and past its end the device is lost. An APU's slots need it all.
        const bool has_room = !traits.unified && pools->shared_free > kSharedMargin;
        traits.pinnable_bytes = has_room ? pools->shared_free - kSharedMargin : 0;
    }
    // Mesa's software driver reports one fixed, small heap and allocates past it.
    if (strstr(properties.description, "llvmpipe")) {
        traits.unified = traits.software = true;
        traits.free_bytes = uint64_t(1) << 50;
    }
    return traits;
}
