// A small model in two shards and two size classes. Nothing is aligned, and each file ends with an expert's last byte.
#pragma once

#include "engine/io/index.h"
#include "tests/support.h"

namespace moe::test {

struct ToyModel {
    explicit ToyModel(int layers = 4, int experts = 8, int used = 2, int64_t part_bytes = 5024) : top_k(used) {
        uint64_t ends[2] = {96, 4128};
        for (int layer = 0; layer < layers; ++layer) {
            for (const char* role : {"down", "gate", "up"}) {
                const int64_t bytes = *role == 'd' && layer % 2 ? 2 * part_bytes - 928 : part_bytes;
                const int shard = layer * 2 / layers;
                tensors.push_back({format("blk.%d.ffn_%s_exps.weight", layer + 1, role),
                                   0,
                                   {bytes, 1, experts},
                                   uint64_t(bytes * experts),
                                   shard,
                                   ends[shard]});
                ends[shard] += bytes * experts;
            }
        }
        std::minstd_rand random;
        for (int shard = 0; shard < 2; ++shard) {
            while (contents[shard].size() < ends[shard]) contents[shard] += char(random() >> 8);
        }
    }

    static std::string name(int shard) { return format("/toy-%05d-of-00002.gguf", shard + 1); }

    Index install(Environment& environment, const std::string& folder = "/model") const {
        Shards shards;
        for (int shard = 0; shard < 2; ++shard) {
            environment.replace(folder + name(shard), contents[shard]);
            shards.push_back(environment.open(folder + name(shard)));
        }
        return Index(shards, tensors, top_k);
    }

    const uint8_t* bytes(const Part& part, int expert) const {
        return reinterpret_cast<const uint8_t*>(&contents[part.tensor.shard][part.offset(expert)]);
    }

    const int top_k;
    std::vector<TensorEntry> tensors;
    std::string contents[2];
};

}  // namespace moe::test
