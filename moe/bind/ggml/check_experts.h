// --check-tensors, for experts that are never loaded whole.
#pragma once

#include "engine/io/index.h"

namespace moe {

// Reads every expert, and throws an Error that names the first tensor which ggml finds invalid.
void check_experts(Environment& environment, const Index& index);

}  // namespace moe
