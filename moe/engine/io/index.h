// Where every expert's bytes lie in a model's files.
//
// A *part* is one expert's slice of one tensor: gate, up, down or the fused gate_up.
// A *layer* here is a block that has routed experts; layers are numbered without gaps.
#pragma once

#include <map>

#include <memory>
#include <optional>

#include "engine/os/environment.h"

namespace moe {

constexpr int kMaxParts = 3;
// Limits on what a header or a trace may claim, far above any real model.
constexpr int kMaxBlocks = 4096;
constexpr int kMaxExpertsPerLayer = 65536;
constexpr int kMaxExperts = 1 << 22;

// A tensor as a GGUF header describes it.
struct TensorEntry {
    std::string name;
    int type = 0;  // a ggml_type
    int64_t shape[3] = {};
    uint64_t bytes = 0;
    int shard = 0;
    uint64_t offset = 0;
};

struct Part {
    TensorEntry tensor;
    uint64_t bytes = 0;

    uint64_t offset(int expert) const { return tensor.offset + expert * bytes; }
};

struct Layer {
    int block = 0;
    int experts = 0;
    int size_class = 0;       // layers with the same types and shapes share one
    std::vector<Part> parts;  // down comes last, as it is needed last

    uint64_t expert_bytes() const;
};

using Shards = std::vector<SharedFile>;

struct ModelFiles {
    Shards shards;
    std::map<std::string, TensorEntry> tensors;
};

// Room to read this many bytes in whole blocks, from any file offset.
inline uint64_t block_span(uint64_t bytes, uint32_t alignment) {
    return round_up(bytes, alignment) + alignment;
}

struct Index {
    Shards shards;
    std::vector<Layer> layers;
    int experts = 0;  // of the widest layer
    int top_k = 0;
    bool partial = false;  // other machines have other layers

    // Takes the tensors that are routed experts. Throws if they contradict each other or overrun their file.
    Index(Shards shards, const std::vector<TensorEntry>& tensors, int top_k);

    int total_experts() const;
    uint64_t total_bytes() const;
    uint64_t largest_part() const;
    uint32_t alignment() const;
    // Whether every expert can be read past the page cache.
    bool direct() const;
    // Tells one part of a model from another, in the names of what is stored about it. Empty for the whole.
    std::string name_part() const;
    // -1 for a block without experts.
    int layer_of_block(int block) const;
};

// The block of a tensor that holds routed experts.
std::optional<int> expert_block(const std::string& tensor_name);

}  // namespace moe
