// A further place to read a shard's bytes from.
#pragma once

#include <algorithm>

#include "engine/os/environment.h"

namespace moe {

// Bytes [start, end) of a shard, which lie at `at` in the copy. All three are on blocks, but for the shard's own end.
struct Extent {
    uint64_t start, end, at;
};

struct Copy {
    SharedFile file;              // null if the mirror lacks this shard
    std::vector<Extent> extents;  // in order

    // The extent that holds this byte of the shard, or else the next one, or else null.
    const Extent* extent_from(uint64_t offset) const {
        const auto found =
            std::partition_point(extents.begin(), extents.end(), [&](const Extent& e) { return e.end <= offset; });
        return found == extents.end() ? nullptr : &*found;
    }
};

// One drive's copies, by shard.
struct Mirror {
    std::string name;
    std::vector<Copy> copies;
    size_t position = 0;  // among those that the settings name
};

}  // namespace moe
