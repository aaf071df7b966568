// For back ends: what a GPU's kernel driver says, beyond the GPU's API.
#pragma once

#include <cstdint>
#include <optional>

namespace moe {

struct GpuPools {
    uint64_t own_free, shared_free;  // of its own memory, and of the RAM that it may map
};

// Nothing unless the driver has fixed pools that it hands out past their end, and a watchdog on long dispatches.
std::optional<GpuPools> gpu_pools(const char* bus_address);

}  // namespace moe
