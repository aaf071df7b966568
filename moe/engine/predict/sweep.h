// Reads a prompt's next layer while this one computes. A long prompt needs nearly every expert, so it takes no guess.
#pragma once

#include "engine/cache/cache.h"

namespace moe {

class Sweep {
public:
    Sweep(const Index& index, Cache& cache) : index_(index), cache_(cache), uses_(cache.shape().keys()) {}

    // Call once the layer's own reads are under way.
    void after(const Visit& visit);
    // All that is missing of these layers, in order.
    void read_whole(int first, int end);

private:
    const Index& index_;
    Cache& cache_;
    std::vector<uint32_t> uses_;  // by key, in prompts
    std::vector<Cache::Prospect> prospects_;
    std::vector<int32_t> wanted_;
};

}  // namespace moe
