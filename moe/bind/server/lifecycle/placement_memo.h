// Which device computed what when a model last stored conversations. That follows the free memory of a card, and
// state from other devices has other bits, so the planner keeps to it where it can.
//
// A memo is a JSON object in the cache's folder "placements", named after the model's file. Version 1 has "version",
// "computation", a hash of all that libllama settled on, and for a planned load "gpu_layers" (null for all),
// "experts_on_cpu" and "expert_pools".
#pragma once

#include "common.h"
#include "engine/plan/plan.h"

namespace moe {

std::optional<Arrangement> earlier_arrangement(const common_params& params);
// Also says if the conversations that were stored last are of no use to this load.
void remember_placement(const common_params& params, const llama_context& context, const Log& log);

}  // namespace moe
