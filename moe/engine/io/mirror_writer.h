// `pymoe mirror`: copies a model's experts, or the same share of each, into a folder.
#pragma once

#include "engine/io/index.h"

namespace moe {

struct WrittenMirror {
    std::vector<std::string> files;
    uint64_t bytes = 0, resumed_bytes = 0;
    double share = 0;
};

// Takes the bytes done and in all, counting the copy and then its check. It may throw anything but an Error, to stop.
using MirrorProgress = std::function<void(uint64_t, uint64_t)>;

// Goes on from what an earlier call left. A file gets its name only once it has been compared with the model.
WrittenMirror write_mirror(Environment& environment, const Index& index, const std::string& folder, uint64_t most_bytes,
                           const MirrorProgress& progress);

}  // namespace moe
