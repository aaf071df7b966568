// The files that `pymoe mirror` writes, and comparing any copy with its shard.
#pragma once

#include "engine/io/copy.h"
#include "engine/io/index.h"

namespace moe {

constexpr std::string_view kMirrorEnding = ".mirror";

// Takes the bytes just done. It may throw, to stop.
using Progress = std::function<void(uint64_t)>;

// The blocks that hold the last `share` of each of a shard's parts, at the places where the shard has them.
std::vector<Extent> expert_extents(const Index& index, int shard, double share);

// Moves the extents to where a mirror file has them, and returns the header that goes before them.
std::string pack_mirror(const File& shard, std::vector<Extent>& extents);
// Nothing for a file that is no mirror file. Throws an Error if it is damaged, or for another shard or version.
std::optional<std::vector<Extent>> read_mirror_header(Environment& environment, const SharedFile& file,
                                                      const File& shard);

// Throws an Error unless the copy holds the shard's bytes in all its extents.
void compare(Environment& environment, const SharedFile& shard, const Copy& copy, const Progress& progress);

}  // namespace moe
