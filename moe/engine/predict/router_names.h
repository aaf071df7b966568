#pragma once

#include <string>

namespace moe {

// A router's tensors, of which all but the first may be empty, and what is done with them.
struct RouterNames {
    std::string weights, norm, bias, selection_bias, mixer_down, mixer_up;
    int gating = 0, groups = 0, groups_used = 0;
    float epsilon = 0;

    bool mixed() const { return !mixer_up.empty(); }
};

}  // namespace moe
