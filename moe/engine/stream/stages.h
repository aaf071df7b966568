// A long prompt goes through the layers in *stages*. Each runs for all its micro-batches while the next is being read.
#pragma once

#include "engine/cache/policy/policy.h"

namespace moe {

// Layers [first, end) are computed, and those up to `ahead` are held in slots too.
struct Stage {
    int first = 0, end = 0, ahead = 0;
    int read_until = 0;  // the layers before this one are read whole, without waiting for their routes

    bool operator==(const Stage& o) const {
        return first == o.first && end == o.end && ahead == o.ahead && read_until == o.read_until;
    }
};

// A layer of the graph, in order.
struct Stop {
    int layer;
    bool can_cut;  // just before its experts
};

// Empty if the experts between two cuts do not fit in the slots. `everywhere` takes every cut, whatever fits.
std::vector<Stage> plan_stages(const Shape& shape, const std::vector<Stop>& stops, int tokens, int micro_batches,
                               bool everywhere);

// With several machines. The part of a stage that falls to one whose layers are those `own` of `all` the blocks; its
// `read_until` is the most that may be read whole.
Stage own_part(const Stage& stage, const std::vector<int>& all, const std::vector<int>& own);
// Has that machine hold as many of its next layers as it has room for, so that its drive works while others compute.
Stage reach_ahead(const Shape& shape, Stage own);

}  // namespace moe
