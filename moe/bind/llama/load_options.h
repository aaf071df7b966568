// What a load is told beyond llama_model_params, whose layout is upstream's.
#pragma once

#include <map>
#include <set>

#include "engine/base/settings.h"
#include "include/pymoe.h"

namespace moe {

// A plan, as the loader follows it.
struct PlannedLoad {
    bool resident;
    uint64_t tier_bytes, pinnable_bytes, reserve_bytes;
    std::map<ggml_backend_dev_t, double> shares = {};  // of each device's experts, in slots
    std::set<int> cpu_blocks = {};
    std::map<ggml_backend_dev_t, double> idle_shares = {};  // besides, while their owners do not need the memory
    IdleRam idle = {};
    uint64_t checkpoint_bytes = 0;  // that a server must claim for each
};

struct LoadOptions {
    Settings settings;
    bool from_environment = true;
    // Batches are warm-ups, which read no expert, until end_warm_up().
    bool warms_up = false;
    Log on_failure;  // is told the cause, if it is set

    // For SLOTS=auto: a plan, or what one has to leave room for.
    std::optional<PlannedLoad> planned;
    std::optional<llama_context_params> context;

    // For a dry load.
    const Settings* real = nullptr;  // those that the machines split the layers by
    bool is_draft = false;
    std::function<bool(int block)> on_cpu;  // whose experts leave their layer's GPU
};

// As llama_model_load_from_splits(), except that a single path stands for all of its model's shards.
llama_model* load_model(const std::vector<std::string>& paths, const llama_model_params& params,
                        const LoadOptions& options);

}  // namespace moe
