// Plans a load from llama-server's own parsed arguments.
#pragma once

#include <optional>

#include "arg.h"
#include "bind/server/lifecycle/intent.h"
#include "json.h"

namespace moe {

// Gives the parameters their Intent, which says too which of the batch sizes the user leaves open.
bool parse_arguments(int argc, char** argv, common_params& params);

// Settles what is open, and says in their Intent how to load. Throws if the model cannot be served.
void plan_server(common_params& params, const Settings& settings, const Log& on_failure);
// Whether the server was given any RPC device.
bool may_lose_workers();

// The exit status, if a plan was asked for and printed.
std::optional<int> print_plan(common_params params, common_models_handler& downloads, bool is_router);
// A measuring child's report, if its router shares the memory out.
std::optional<common_json> report_needs(common_params params, common_models_handler& downloads);
// Says where the server can now be reached, if `pymoe serve` has started it.
void announce(const common_params& params, const std::vector<std::string>& addresses);
// Upstream's, from server-context.cpp.
void limit_outputs(common_params& params);

}  // namespace moe
