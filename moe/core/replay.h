// Timings that need a real drive and no model: a trace through the live cache, and raw reads.
#pragma once

#include "core/index.h"
#include "core/json.h"
#include "core/settings.h"
#include "core/trace.h"

namespace moe {

struct Replay {
    enum class Prefetch { None, TopK, TwiceTopK, Oracle };

    Prefetch prefetch = Prefetch::None;
    int lookahead = 1;
    double compute_ms = 0;  // per token
    double attention_share = 0.5;
    int warm_tokens = 0;  // the last prompt tokens to run first, uncounted
    int tokens = 0;       // decoded tokens to run; 0 for all
    bool lock = true;
};

// Reads for real, and stands in for compute by waiting.
Json replay(const Index& index, const Trace& trace, const Settings& settings, const Replay& options, const Log& log);

// Random reads of the settings' size and depth, through the reader that streams experts.
Json measure_drive(const Shard& shard, const Settings& settings, double seconds, const Log& log);

}  // namespace moe
