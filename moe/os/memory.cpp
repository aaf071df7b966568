#include "os/memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

#include "os/cgroups.h"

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

// A cgroup's limit has already left the rest of the machine its room.
uint64_t HostMemory::reserve() const {
    return limited ? std::max(64 * MiB, total / 25) : std::clamp(available / 10, 256 * MiB, 6 * GiB);
}

HostMemory read_host_memory(const std::string& root) {
    HostMemory memory;
    memory.total = read_field(root + "/proc/meminfo", "MemTotal:") << 10;
    memory.available = read_field(root + "/proc/meminfo", "MemAvailable:") << 10;
    // Pages that a GPU's driver keeps for reuse after a program ends, and gives up on demand.
    memory.available += read_field(root + "/proc/meminfo", "GPUReclaim:") << 10;
    if (memory.total == 0) throw Error("cannot read /proc/meminfo");

    for (const Cgroup& group : cgroups(root, "memory")) apply_cgroup(group.folder, group.v2, memory);
    return memory;
}

}  // namespace moe
