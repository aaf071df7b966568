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

// Whether these layers' experts can stay at hand for a stage.
bool has_room_for(Shape shape, int first, int end);
inline bool pass_pays(int cramped_layers, int layers) {
    return 2 * cramped_layers <= layers;
}

// Chooses each stage as the one before it runs. A cut lies just after a router, so a stage of one layer has all its
// routes before it starts. A longer one costs the host less, but has to read its other layers whole.
class Stages {
public:
    enum class Cuts {
        ByRoutes,    // long stages only while nearly every expert is used
        Blind,       // no route is seen ahead of its layer
        Everywhere,  // each one, whatever fits
    };

    Stages(Shape shape, const std::vector<Stop>& stops, int micro_batches, Cuts cuts);

    // Those between two cuts whose experts fit neither in the slots nor in the RAM tier, and so are read again.
    int cramped_layers() const { return cramped_layers_; }
    bool possible() const { return pass_pays(cramped_layers_, ends_.back() - start_); }
    // The layers before which a stage may start.
    std::vector<int> cuts() const { return {ends_.begin(), ends_.end() - 1}; }

    const Stage& current() const { return stage_; }
    bool is_first() const { return first_; }
    bool is_last() const { return stage_.end == ends_.back(); }
    // Its part of that many tokens. Those of all the stages add up.
    int share_of(int tokens) const;
    // Nearly every expert is being used, so the next stage is read whole.
    void read_whole();
    void advance();

private:
    int end_of_stage_from(int first, bool may_be_long) const;

    const Shape shape_;
    const Cuts cuts_;
    std::vector<int> ends_;
    int start_ = 0, longest_ = 0, cramped_layers_ = 0;
    Stage stage_;
    bool first_ = true;
};

// For a blind pass: whether that many tokens will use nearly every expert.
bool surely_dense(const Shape& shape, int tokens);

// With several machines. The part of a stage that falls to one whose layers are those `own` of `all` the blocks; its
// `read_until` is the most that may be read whole.
Stage own_part(const Stage& stage, const std::vector<int>& all, const std::vector<int>& own);
// Has that machine hold as many of its next layers as it has room for, so that its drive works while others compute.
Stage reach_ahead(const Shape& shape, Stage own);

}  // namespace moe
