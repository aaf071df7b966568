#pragma once

#include <filesystem>
#include <vector>

namespace moe {

struct Cgroup {
    std::filesystem::path folder;  // may be absent: a container's mount starts at its own group
    bool v2;
};

// The process's own and all above it, for one controller.
std::vector<Cgroup> cgroups(const std::string& root, const std::string& controller);

}  // namespace moe
