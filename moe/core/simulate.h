// Replays a trace through the live cache's directory and policies, without reads.
#pragma once

#include "core/json.h"
#include "core/trace.h"

namespace moe {

struct Simulation {
    int slots = 0;        // over all layers
    int warm_tokens = 0;  // decoded tokens that warm the cache, as a prompt does
    // Speculative decoding: a step routes this many tokens at once and advances by `accepted` on average.
    int window = 1;
    double accepted = 1;
};

struct Outcome {
    uint64_t used = 0, misses = 0;
    double tokens = 0;
};

// Counts decoded tokens only.
Outcome simulate(const Trace& trace, const PolicyKind& policy, const Simulation& simulation);

// For each predictor that the trace supports: its recall, and the share of its guesses that were not used.
std::vector<Json> score_predictors(const Trace& trace);

}  // namespace moe
