// Planning a load that shares the memory with other models. Like calls.h, it is no part of the stable interface.
#pragma once

#include "bind/llama/calls.h"
#include "engine/plan/sharing.h"

namespace moe {

struct MeasuredLoad {
    PoolBytes room;  // what it found
    Needs needs;
};

// `budget` stands for what is free, in the pools that it names. Throws.
PYMOE_API MeasuredLoad measure_load(LoadRequest request, const Settings& settings, const PoolBytes& budget);
// The same room, for a model that cannot be read yet.
PYMOE_API PoolBytes measure_room(const llama_model_params& params, const Settings& settings);
// As plan_load(), with no more than `share` of the pools that it names.
PYMOE_API LoadPlan plan_load_within(LoadRequest request, const Settings& settings, const PoolBytes& share);

}  // namespace moe
