// What llama-server has been asked beyond its flags. It travels with its common_params.
//
// `pymoe serve` and `pymoe plan` ask through PYMOE_PLAN. With `choose`, the server picks its own context, batches and
// RAM tier. `print` picks them, writes the plan to stdout and exits; `pretend` does that for ONEBIT_MOE_MACHINE's GPUs.
// PYMOE_PLAN_MEMORY replaces the bytes of RAM that may be used.
#pragma once

#include "bind/llama/load_options.h"

namespace moe {

struct Intent {
    std::string plan, plan_memory;  // those variables
    bool batch_is_open = false, micro_batch_is_open = false;

    // Once a load has been planned.
    std::optional<LoadOptions> target = {}, draft = {};
};

}  // namespace moe
