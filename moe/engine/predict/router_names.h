#pragma once

#include <string>

namespace moe {

// Softmax keeps the order of the logits, which is all that matters without a selection bias.
enum class Gating { Softmax, Sigmoid, SqrtSoftplus, Identity };

// A router's tensors, any of which may be empty, and what is done with them.
struct RouterNames {
    std::string weights, norm, bias, selection_bias, mixer_down, mixer_up;
    Gating gating = Gating::Softmax;
    int groups = 0, groups_used = 0;
    float epsilon = 0;
    bool tapped = false;  // the predictor's input is not the experts', but the matmul's fourth source
    bool unnormed = false, normed_twice = false;  // as in Router
};

}  // namespace moe
