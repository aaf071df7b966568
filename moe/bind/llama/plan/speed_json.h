#pragma once

#include "engine/base/json.h"
#include "engine/plan/speed.h"

namespace moe {

Json describe(const Demand& demand);
// Throws. What it leaves out has its default.
Demand parse_demand(const Json& json);
Json describe(const Speed& speed);

}  // namespace moe
