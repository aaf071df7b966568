// How much RAM this process can still take.
#pragma once

#include <algorithm>

#include "engine/base/text.h"

namespace moe {

struct HostMemory {
    uint64_t total = 0;      // the machine's, or the tightest cgroup limit
    uint64_t available = 0;  // counting page cache that can be reclaimed
    bool limited = false;    // by a cgroup
    // Windows promises memory as it is allocated, a GPU's too, and only as much as RAM and its page files can hold.
    uint64_t commit = UINT64_MAX;

    uint64_t takeable() const { return std::min(available, commit); }
    // What is left to the desktop. A limit has already left the rest of the machine its room.
    uint64_t reserve() const {
        return limited ? std::max(64 * MiB, total / 25) : std::clamp(takeable() / 10, 256 * MiB, 6 * GiB);
    }
    uint64_t usable() const { return minus(takeable(), reserve()); }
};

}  // namespace moe
