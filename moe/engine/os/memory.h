// How much RAM this process can still take.
#pragma once

#include <algorithm>

#include "engine/base/text.h"

namespace moe {

struct HostMemory {
    uint64_t total = 0;      // the machine's, or the tightest cgroup limit
    uint64_t available = 0;  // counting page cache that can be reclaimed
    bool limited = false;    // by a cgroup

    // What is left to the desktop. A limit has already left the rest of the machine its room.
    uint64_t reserve() const {
        return limited ? std::max(64 * MiB, total / 25) : std::clamp(available / 10, 256 * MiB, 6 * GiB);
    }
    uint64_t usable() const { return minus(available, reserve()); }
};

}  // namespace moe
