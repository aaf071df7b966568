#pragma once

#include "include/device_traits.h"

namespace moe {

inline ggml_device_traits cpu_traits(ggml_backend_dev_t device) {
    ggml_device_traits traits = ggml_usual_device_traits(device);
    traits.fuses = false;
    traits.unified = true;
    return traits;
}

}  // namespace moe
