// ONEBIT_MOE_SLOTS=auto, for a load that no server has planned.
#pragma once

#include "base/settings.h"
#include "include/server_calls.h"

namespace moe {

// With what pymoe_expect() and pymoe_expect_server() have said.
LoadRequest expected_load(std::vector<std::string> paths, const llama_model_params& params);
LoadPlan plan_load(LoadRequest request, const Settings& settings);

}  // namespace moe
