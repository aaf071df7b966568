// The back end that a plan assumes for a GPU that is only described.
#pragma once

#include "backends/vulkan/limits.h"

namespace moe {

namespace described = vulkan;

}  // namespace moe
