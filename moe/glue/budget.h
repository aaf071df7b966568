// ONEBIT_MOE_SLOTS=auto: one budget for everything that a loaded model takes.
#pragma once

#include "core/json.h"
#include "core/settings.h"
#include "pymoe.h"

namespace moe {

// What the calling thread's next loads are told; see pymoe.h.
struct LoadContext {
    Variables variables;  // empty: the environment
    std::optional<llama_context_params> context;
    pymoe_server* server = nullptr;
    int warming_up = 0;

    Settings settings() const;
};
LoadContext& load_context();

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
    Json json() const;
    std::vector<std::string> explain() const;
};

// The RAM that is available, less room for the desktop.
uint64_t usable_host_memory();

// Measures by loading the model and a context without allocating them. `memory` replaces usable_host_memory() unless it
// is 0.
Plan make_plan(const std::vector<std::string>& paths, llama_model_params params, const Settings& settings,
               uint64_t memory);

}  // namespace moe
