// Reads the headers of a GGUF model, over all its shards, without touching tensor data.
#pragma once

#include "engine/io/index.h"

namespace moe {

struct Header {
    Shards shards;
    std::vector<TensorEntry> tensors;
    std::string architecture;
    int top_k = 0;
    int context_length = 0;
    int replay_tokens = 0;  // of a synthetic model that replays a recording

    Index index() const { return Index(shards, tensors, top_k); }
};

// Takes any shard. Throws an Error that names the file and what is wrong with it.
Header read_header(const std::string& path);

// Of only these, which need not be all. It has no more than their tensors.
Header read_shards(const std::vector<std::string>& paths);

// All shards' paths, from any one of them.
std::vector<std::string> shard_paths(const std::string& path);

}  // namespace moe
