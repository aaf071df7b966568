#include "os/memory.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <optional>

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

HostMemory read_host_memory(const std::string& root) {
    HostMemory memory;
    memory.total = read_field(root + "/proc/meminfo", "MemTotal:") << 10;
    memory.available = read_field(root + "/proc/meminfo", "MemAvailable:") << 10;
    if (memory.total == 0) throw Error("cannot read /proc/meminfo");

    std::ifstream groups(root + "/proc/self/cgroup");
    for (std::string line; std::getline(groups, line);) {
        const auto fields = split(line, ':');
        if (fields.size() < 3) continue;
        const auto controllers = split(fields[1], ',');
        const bool v2 = fields[1].empty();
        if (!v2 && std::count(controllers.begin(), controllers.end(), "memory") == 0) continue;
        // A container's mount starts at its own group, so the deeper folders may be absent.
        fs::path folder = root + (v2 ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory");
        apply_cgroup(folder, v2, memory);
        for (const fs::path& step : fs::path(line.substr(fields[0].size() + fields[1].size() + 2)).relative_path()) {
            apply_cgroup(folder /= step, v2, memory);
        }
    }
    return memory;
}

}  // namespace moe
