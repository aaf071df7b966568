// What kernels.cpp defines. Only a CPU that has those instructions may call them.
#pragma once

#include "backends/cuda/twin/twin.h"

namespace moe::cuda::twin {

extern const Kernels kAvx2Kernels, kAvx512Kernels;

}  // namespace moe::cuda::twin
