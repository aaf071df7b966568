// How much RAM this process can still take.
#pragma once

#include "base/text.h"

namespace moe {

struct HostMemory {
    uint64_t total = 0;      // the machine's, or the tightest cgroup limit
    uint64_t available = 0;  // counting page cache that can be reclaimed
    bool limited = false;    // by a cgroup

    // What is left to the desktop.
    uint64_t reserve() const;
    uint64_t usable() const { return minus(available, reserve()); }
};

// From /proc/meminfo and every cgroup, v1 or v2, above the process. Tests give another root.
HostMemory read_host_memory(const std::string& root = "");

}  // namespace moe
