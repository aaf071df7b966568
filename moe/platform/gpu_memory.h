// For back ends: what a GPU's kernel driver says, beyond the GPU's API.
#pragma once

#include <cstdint>
#include <optional>

namespace moe {

struct GpuPools {
    uint64_t own_free, shared_free;  // of its own memory, and of the RAM that it may map
};

// Systems know a GPU by one or the other.
struct GpuAddress {
    const char* on_bus;   // or null
    const uint8_t* luid;  // eight bytes, or null
};

// Nothing unless the driver has fixed pools that it hands out past their end, and a watchdog on long dispatches.
std::optional<GpuPools> gpu_pools(const GpuAddress& gpu);

}  // namespace moe
