// How much RAM and how many cores the process can take, and what a GPU's driver has left.
#include <sched.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

#include "platform/gpu_memory.h"
#include "platform/linux/cgroups.h"
#include "platform/linux/system.h"

namespace moe {
namespace {

namespace fs = std::filesystem;

// Nothing for a missing file, or for "max".
std::optional<uint64_t> read_number(const fs::path& path) {
    uint64_t value = 0;
    return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

uint64_t read_field(const fs::path& path, const std::string& name) {
    std::ifstream file(path);
    uint64_t value = 0;
    for (std::string word; file >> word;) {
        if (word == name && file >> value) break;
    }
    return value;
}

// ZFS's cache is no page cache, so the kernel does not count it. It gives way down to its minimum.
uint64_t spare_zfs_cache(const std::string& root) {
    std::ifstream file(root + "/proc/spl/kstat/zfs/arcstats");
    uint64_t size = 0, least = 0, type = 0;
    for (std::string word; file >> word;) {
        if (word == "size" || word == "c_min") file >> type >> (word == "size" ? size : least);
    }
    return minus(size, least);
}

void apply_cgroup(const fs::path& folder, bool v2, HostMemory& memory) {
    const uint64_t limit = v2 ? std::min(read_number(folder / "memory.max").value_or(UINT64_MAX),
                                         read_number(folder / "memory.high").value_or(UINT64_MAX))
                              : read_number(folder / "memory.limit_in_bytes").value_or(UINT64_MAX);
    const std::string prefix = v2 ? "" : "total_";
    const uint64_t cache = read_field(folder / "memory.stat", prefix + "inactive_file") +
                           read_field(folder / "memory.stat", prefix + "active_file");
    const uint64_t used =
        minus(read_number(folder / (v2 ? "memory.current" : "memory.usage_in_bytes")).value_or(0), cache);
    memory.limited |= limit < memory.total;
    memory.total = std::min(memory.total, limit);
    memory.available = std::min(memory.available, minus(limit, used));
}

}  // namespace

HostMemory read_host_memory(const std::string& root) {
    HostMemory memory;
    memory.total = read_field(root + "/proc/meminfo", "MemTotal:") << 10;
    memory.available = read_field(root + "/proc/meminfo", "MemAvailable:") << 10;
    // Pages that a GPU's driver keeps for reuse after a program ends, and gives up on demand.
    memory.available += read_field(root + "/proc/meminfo", "GPUReclaim:") << 10;
    memory.available += spare_zfs_cache(root);
    if (memory.total == 0) throw Error("cannot read /proc/meminfo");

    for (const Cgroup& group : cgroups(root, "memory")) apply_cgroup(group.folder, group.v2, memory);
    return memory;
}

int usable_cores(const std::string& root) {
    cpu_set_t allowed;
    double cores = sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : CPU_SETSIZE;
    for (const Cgroup& group : cgroups(root, "cpu")) {
        double quota = 0, period = 0;
        std::ifstream(group.folder / (group.v2 ? "cpu.max" : "cpu.cfs_quota_us")) >> quota >> period;
        if (!group.v2) std::ifstream(group.folder / "cpu.cfs_period_us") >> period;
        if (quota > 0 && period > 0) cores = std::min(cores, quota / period);
    }
    return std::max(1, int(cores));  // a thread that is throttled holds all the others up
}

// Only amdgpu has such pools.
std::optional<GpuPools> gpu_pools(const GpuAddress& gpu) {
    if (!gpu.on_bus) return {};
    const auto free_in = [&](const char* pool) -> std::optional<uint64_t> {
        const std::string start = format("/sys/bus/pci/devices/%s/mem_info_%s_", gpu.on_bus, pool);
        const uint64_t total = read_number(start + "total").value_or(0);
        return total ? std::optional(minus(total, read_number(start + "used").value_or(0))) : std::nullopt;
    };
    const std::optional<uint64_t> shared = free_in("gtt");
    return shared ? std::optional(GpuPools{free_in("vram").value_or(0), *shared}) : std::nullopt;
}

}  // namespace moe
