// ONEBIT_MOE_SLOTS=auto: one budget for everything that a loaded model takes.
#pragma once

#include "llama/load_options.h"

namespace moe {

struct Plan {
    bool resident = false;
    int slots = 0, experts = 0;
    double share = 0;  // of the experts; not above 0 if not even the rest fits
    uint32_t context = 0;
    uint64_t budget = 0;  // the RAM that may be used
    uint64_t dense = 0, kv = 0, compute = 0, overhead = 0, slot_bytes = 0;
    uint64_t prompt_cache = 0, checkpoint_bytes = 0;
    int checkpoints = 0;      // for each sequence
    uint64_t companions = 0;  // a draft model, an MTP context and a projector
    uint64_t spare_ram = 0;   // what a RAM tier under a discrete GPU could usefully take
    std::string device;

    uint64_t total() const {
        return dense + kv + compute + prompt_cache + checkpoint_bytes + companions + overhead + slot_bytes;
    }
    std::vector<std::string> explain() const;
};

// The RAM that is available, less room for the desktop.
uint64_t usable_host_memory();

// Measures by loading the model and a context without allocating them. `memory` replaces usable_host_memory() unless it
// is 0.
Plan make_plan(const std::vector<std::string>& paths, llama_model_params params, const LoadOptions& options,
               uint64_t memory);

}  // namespace moe
