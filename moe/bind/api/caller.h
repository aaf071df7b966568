// What a program has told pymoe.h about its thread's next calls to llama.h, whose functions have no argument for it.
// Each of those calls reads this once, as it begins.
#pragma once

#include "bind/llama/load_options.h"

namespace moe {

// With the environment's settings, unless it has given others. Throws an Error if they cannot be parsed.
LoadOptions callers_options();

}  // namespace moe
