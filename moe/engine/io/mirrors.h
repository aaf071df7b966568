// Finds the mirrors that ONEBIT_MOE_MIRRORS names, and admits those that hold the model's bytes.
#pragma once

#include "engine/io/copy.h"
#include "engine/io/index.h"

namespace moe {

// `names` are the shards' paths as the user knows them, before links are followed. A mirror that cannot be used costs
// one log line, and is left out.
std::vector<Mirror> open_mirrors(Environment& environment, const Index& index, const std::vector<std::string>& names,
                                 const Settings& settings, const Log& log);

}  // namespace moe
