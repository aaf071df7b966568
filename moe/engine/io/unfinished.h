// A downloader may give a file its full size first. What it has yet to write then reads as zeros.
#pragma once

#include "engine/io/index.h"

namespace moe {

// Throws an Error that names the file. Weights that really are zero pass, though a filesystem may keep them as holes.
void require_finished(Environment& environment, const Shards& shards, const std::vector<TensorEntry>& tensors);

}  // namespace moe
