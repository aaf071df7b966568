#pragma once

#include "include/sparse_memory.h"

namespace moe {

extern const ggml_sparse_calls kCpuSparseCalls;

}  // namespace moe
