// Reads a prompt's next layer while this one computes: the experts that its routes name, where those come ahead of it,
// and otherwise as many of the likely ones as can be read with little waste.
#pragma once

#include "engine/cache/cache.h"

namespace moe {

class Sweep {
public:
    Sweep(const Index& index, Cache& cache);

    void begin_prompt();
    // Call before the cache takes the route, or as soon as it is known. `whole`: the layer has no more to come.
    void note(const Visit& visit, bool whole);
    // Whether nearly all the missing experts have been needed, in the few layers up to `layer`, or so far in `next`.
    bool is_dense(int layer, int next) const;

    // Without stages. Call once the layer's own reads are under way.
    void after(const Visit& visit);

    // With stages: see Stage for the arguments.
    void enter(int first, int end, int read_until);
    // Those that note() has newly seen.
    void read_named();

private:
    struct Tally {
        bool watched = false, whole = false;
        int used = 0, missing = 0, missing_used = 0;
    };

    void watch(int layer);
    double chance(int first, int end) const;
    double recent_chance(int layer) const;
    void want_likely(int layer, double chance, int uploads);
    void want_used(int layer);
    void read(int layer, int ahead, bool long_shot = false);

    const Index& index_;
    Cache& cache_;
    std::vector<uint32_t> uses_;  // by key, in all prompts
    // Of this prompt. An expert is missing if only the drive had it when its layer was first looked at.
    std::vector<Tally> tallies_;
    std::vector<uint8_t> used_, missing_;

    int named_layer_ = 0;
    std::vector<int32_t> named_, wanted_;
    std::vector<Cache::Prospect> prospects_;
};

}  // namespace moe
