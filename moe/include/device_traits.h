// What a back end says about one of its devices. Nothing outside backends/ knows a GPU's API. Plain C.
#pragma once

#include "ggml-backend.h"

struct ggml_device_traits {
    // Of one weight tensor.
    uint64_t max_tensor_bytes, max_tensor_weights;
    uint64_t binding_alignment;

    // Whether a node's result can depend on its neighbours in the graph and on where its tensors lie, and for a single
    // token on how far into the graph it comes.
    bool fuses;
    bool watchdog;  // its driver ends a long dispatch

    bool unified;  // what it allocates comes out of RAM
    uint64_t free_bytes;
    uint64_t carve_out_bytes;  // the part of those that the firmware has set aside, which the system does not count
    uint64_t pinnable_bytes;   // of RAM, for the tier
    bool duplex;               // its copy queue runs uploads and downloads at once

    uint64_t driver_version;
    char driver_name[48];  // the same in words, or empty
    bool software;         // so its speed is of no interest
    // Its kernels read on past a matrix, and multiply that by zero. Slots must not start out as NaN.
    bool reads_past_weights;
    int32_t bus_divisor;  // a benchmark has made its bus this many times narrower
};

typedef struct ggml_device_traits (*ggml_backend_device_traits_t)(ggml_backend_dev_t);
// The name under which a back end exports that function.
#define GGML_BACKEND_DEVICE_TRAITS "ggml_backend_device_traits"

// The cautious ones, from what ggml knows of any device.
static inline struct ggml_device_traits ggml_usual_device_traits(ggml_backend_dev_t device) {
    size_t free_bytes = 0, total = 0;
    ggml_backend_dev_memory(device, &free_bytes, &total);
    const bool unified = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU;
    const struct ggml_device_traits traits = {UINT64_MAX, UINT64_MAX, 1, true, false, unified, free_bytes, 0,
                                              UINT64_MAX, false,      0, "",   false, false,   1};
    return traits;
}
