// ONEBIT_MOE_SLOTS=auto, for a load that no server has planned.
#pragma once

#include "bind/llama/calls.h"
#include "engine/base/settings.h"

namespace moe {

// With the context that the options expect.
LoadRequest expected_load(std::vector<std::string> paths, const llama_model_params& params, const LoadOptions& options);

}  // namespace moe
