// Times a trace through the live cache, with real reads and no model.
#pragma once

#include "engine/base/stats.h"
#include "engine/io/index.h"
#include "lab/trace.h"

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

struct Replayed {
    uint64_t elapsed_ns = 0;
    Report report;  // of the decoded tokens alone
};

// Waits in place of computing.
Replayed replay(Environment& environment, const Index& index, const Trace& trace, const Settings& settings,
                const Replay& options, const Log& log);

}  // namespace moe
