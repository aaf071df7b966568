// Plans a load from llama-server's own parsed arguments.
//
// `pymoe serve` and `pymoe plan` ask through PYMOE_PLAN. With `choose`, the server picks its own context, batches and
// RAM tier. `print` picks them, writes the plan to stdout and exits; `pretend` does that for ONEBIT_MOE_MACHINE's GPUs.
// PYMOE_PLAN_MEMORY replaces the bytes of RAM that may be used.
#pragma once

#include <functional>
#include <optional>

#include "arg.h"

namespace moe {

// Notes which of the batch sizes the user leaves open.
bool parse_arguments(common_params& params, const std::function<bool()>& parse);

// Settles what is open, and has this thread's next load follow the plan. Throws if the model cannot be served.
// `params` must have its limits on outputs.
void plan_server(common_params& params);

// The exit status, if a plan was asked for and printed.
std::optional<int> print_plan(common_params params, common_models_handler& downloads, bool is_router);
// Upstream's, from server-context.cpp.
void limit_outputs(common_params& params);

}  // namespace moe
