// What streaming needs to know about ggml's devices.
#pragma once

#include <map>

#include "engine/cache/layout.h"
#include "include/ballast.h"
#include "include/copy_queue.h"
#include "include/cpu_twin.h"
#include "include/device_traits.h"
#include "include/kernel_copy.h"
#include "include/sparse_memory.h"

namespace moe {

bool is_cpu(ggml_backend_dev_t device);
// From its back end.
ggml_device_traits traits_of(ggml_backend_dev_t device);

// Null for a device that cannot stream.
const ggml_copy_calls* copy_calls(ggml_backend_dev_t device);
// Null for one that holds no memory ahead.
ggml_backend_hold_t hold_of(ggml_backend_dev_t device);
// Null for one whose buffers need all their memory.
const ggml_sparse_calls* sparse_calls(ggml_backend_dev_t device);
// Null for one whose bits the CPU cannot give.
ggml_backend_compare_twin_t twin_of(ggml_backend_dev_t device);

// As in include/kernel_copy.h. False also where the back end has no such copy.
bool copy_by_kernel(ggml_backend_t backend, void* to, const void* from, size_t row_bytes, size_t rows = 1,
                    size_t from_stride = 0);

struct DeviceChoice {
    std::function<ggml_backend_dev_t(int block)> usual;
    std::vector<ggml_backend_dev_t> gpus;  // that may be named instead
    std::map<ggml_backend_dev_t, double> shares = {}, idle_shares = {};
};

// Puts each layer on the device that ONEBIT_MOE_DEVICE names, or else on its own. Lists those used in `devices`.
std::vector<Placement> place_layers(const Index& index, const DeviceChoice& choice, const std::string& name,
                                    std::vector<ggml_backend_dev_t>& devices);

}  // namespace moe
