// Every GPU has such pools under Windows, which also resets one whose work takes over two seconds.
#include "platform/gpu_memory.h"

#include "engine/base/numbers.h"
#include "platform/windows/win32.h"
// After windows.h, which they need.
#include <dxgi1_4.h>
#include <wrl/client.h>

#include <algorithm>

namespace moe {

std::optional<GpuPools> gpu_pools(const GpuAddress& gpu) {
    using Microsoft::WRL::ComPtr;
    constexpr uint64_t kForTheDesktop = GiB;  // a process is told only what it uses itself
    if (!gpu.luid) return {};
    LUID luid;
    memcpy(&luid, gpu.luid, sizeof luid);
    ComPtr<IDXGIFactory4> factory;
    ComPtr<IDXGIAdapter3> adapter;
    DXGI_ADAPTER_DESC described;
    if (FAILED(CreateDXGIFactory1(IID_PPV_ARGS(&factory))) ||
        FAILED(factory->EnumAdapterByLuid(luid, IID_PPV_ARGS(&adapter))) || FAILED(adapter->GetDesc(&described)))
        return {};
    DXGI_QUERY_VIDEO_MEMORY_INFO own = {}, shared = {};
    adapter->QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_LOCAL, &own);
    adapter->QueryVideoMemoryInfo(0, DXGI_MEMORY_SEGMENT_GROUP_NON_LOCAL, &shared);
    return GpuPools{
        minus(std::min(minus(described.DedicatedVideoMemory, kForTheDesktop), own.Budget), own.CurrentUsage),
        minus(described.SharedSystemMemory, shared.CurrentUsage)};
}

}  // namespace moe
