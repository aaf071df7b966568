// Machines and plans, as users see them.
#pragma once

#include "engine/base/json.h"
#include "engine/plan/plan.h"

namespace moe {

Json describe(const Machine& machine);
// A built-in one, or a file that has a description, by itself or as its "machine". Throws an Error.
Machine read_machine(const std::string& name);

// `devices` names the pools.
Json describe(const Plan& plan, const Machine& machine, const std::vector<std::string>& devices);
std::vector<std::string> explain(const Json& plan);

}  // namespace moe
