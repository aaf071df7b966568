#pragma once

#include <string>

namespace moe {

// Those of the process's affinity, or fewer if a cgroup's quota says so. Tests give another root.
int usable_cores(const std::string& root = "");

}  // namespace moe
