// llama-server's options as upstream's own parser reads them, for pymoe/serving/options.py.
#pragma once

#include "common.h"
#include "json.h"

namespace moe {

// For every spelling of a flag: its `name`, which is the last spelling, and how many `values` follow it.
common_json describe_flags();

// What the flags, the variables and config.ini say, without acting on any of it. By `name`, each has its `source` and
// its `value` in base64, since a path need not be UTF-8. It clears the variables, and throws at an unknown flag.
common_json read_options(int argc, char** argv, common_params& params);

}  // namespace moe
