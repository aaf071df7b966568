// include/device_traits.h. Compiled into the Vulkan backend.
#include <cstring>

#include "backends/vulkan/hooks.h"
#include "backends/vulkan/limits.h"
#include "platform/gpu_memory.h"

ggml_device_traits ggml_vk_device_traits(ggml_backend_dev_t device) {
    constexpr uint64_t kSharedMargin = uint64_t(2) << 30;
    ggml_device_traits traits = moe::vulkan::common_traits(device);
    ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(device, &properties);

    if (const auto pools = properties.device_id ? moe::gpu_pools(properties.device_id) : std::nullopt) {
        traits.watchdog = true;
        traits.carve_out_bytes = traits.unified ? pools->own_free : 0;
        // Pinned memory comes from the shared pool, and past its end the device is lost. An APU's slots need it all.
        const bool has_room = !traits.unified && pools->shared_free > kSharedMargin;
        traits.pinnable_bytes = has_room ? pools->shared_free - kSharedMargin : 0;
    }
    const size_t number = static_cast<ggml_backend_vk_device_context*>(device->context)->device;
    const vk::PhysicalDevice physical =
        vk_instance.instance.enumeratePhysicalDevices()[vk_instance.device_indices[number]];
    traits.driver_version = physical.getProperties().driverVersion;
    // Mesa's software driver reports one fixed, small heap and allocates past it.
    if (strstr(properties.description, "llvmpipe")) {
        traits.unified = traits.software = true;
        traits.free_bytes = uint64_t(1) << 50;
    }
    return traits;
}
