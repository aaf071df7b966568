// The top-k that trades exactness for fewer reads (ONEBIT_MOE_SUBST).
#pragma once

#include "engine/base/settings.h"

namespace moe {

class Substitution {
public:
    // One token's view of a layer's experts.
    struct Scores {
        const float* selection;    // what the router ranks by: with its bias, and -inf outside the chosen groups
        const float* probability;  // what it weighs by
        bool logits;               // `probability` has yet to go through a softmax
    };

    Substitution(SubstitutionRule rule, float ratio) : rule_(rule), ratio_(ratio) {}

    // Writes a token's top_k ids and returns how many reads it avoided. `at_hand` marks the experts that cost
    // no read, and gains those that this token will have read.
    int choose(const Scores& scores, int experts, int top_k, uint8_t* at_hand, int32_t* ids);

private:
    const SubstitutionRule rule_;
    const float ratio_;
    std::vector<int32_t> ranked_;
};

}  // namespace moe
