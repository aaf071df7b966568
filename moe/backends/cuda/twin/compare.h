#pragma once

#include "include/cpu_twin.h"

namespace moe::cuda::twin {

ggml_twin_comparison compare(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows);

}  // namespace moe::cuda::twin
