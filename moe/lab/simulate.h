// Replays a trace through the live cache, without reads.
#pragma once

#include "lab/trace.h"

namespace moe {

struct Simulation {
    int slots = 0;        // over all layers
    int warm_tokens = 0;  // decoded tokens that warm the cache, as a prompt does
    // Speculative decoding: a step routes this many tokens at once and advances by `accepted` on average.
    int window = 1;
    double accepted = 1;
    double cpu_share = 0;  // of the misses, which then take a slot only if they earn it
};

struct Outcome {
    uint64_t used = 0, misses = 0, admitted = 0;
    double tokens = 0;
};

// Counts decoded tokens only.
Outcome simulate(const Trace& trace, const PolicyKind& policy, const Simulation& simulation);

struct PredictorScore {
    const char* name;
    double recall;
    double waste;  // the share of its guesses that were not used
};
// For each predictor that the trace supports.
std::vector<PredictorScore> score_predictors(const Trace& trace);

}  // namespace moe
