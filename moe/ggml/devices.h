// What streaming needs to know about ggml's devices.
#pragma once

#include <map>

#include "cache/layout.h"
#include "include/copy_queue.h"

namespace moe {

bool is_cpu(ggml_backend_dev_t device);
// Whether what it allocates comes out of RAM: the CPU, an integrated GPU or a software one.
bool shares_host_memory(ggml_backend_dev_t device);
uint64_t free_memory(ggml_backend_dev_t device);
// The free part of what the firmware has set aside for an integrated GPU. Linux does not count it as RAM.
uint64_t carve_out(ggml_backend_dev_t device);
// The RAM that the tier may pin for it.
uint64_t pinnable_memory(ggml_backend_dev_t device);
bool is_amdgpu(ggml_backend_dev_t device);

// Null for a device that cannot stream.
const ggml_copy_calls* copy_calls(ggml_backend_dev_t device);

struct DeviceChoice {
    std::function<ggml_backend_dev_t(int block)> usual;
    std::vector<ggml_backend_dev_t> gpus;  // that may be named instead
    std::map<ggml_backend_dev_t, double> shares = {};
};

// Puts each layer on the device that ONEBIT_MOE_DEVICE names, or else on its own. Lists those used in `devices`.
std::vector<Placement> place_layers(const Index& index, const DeviceChoice& choice, const std::string& name,
                                    std::vector<ggml_backend_dev_t>& devices);

}  // namespace moe
