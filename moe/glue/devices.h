// What streaming needs to know about ggml's devices.
#pragma once

#include "core/layout.h"
#include "ggml-backend.h"

struct llama_model;

namespace moe {

bool is_cpu(ggml_backend_dev_t device);
// Whether what it allocates comes out of RAM: the CPU, an integrated GPU or a software one.
bool shares_host_memory(ggml_backend_dev_t device);
uint64_t free_memory(ggml_backend_dev_t device);
// The free part of what the firmware has set aside for an integrated GPU. Linux does not count it as RAM.
uint64_t carve_out(ggml_backend_dev_t device);

// Puts each layer on the device that ONEBIT_MOE_DEVICE names, or else on its own. Lists those used in `devices`.
std::vector<Placement> place_layers(const llama_model& model, const Index& index, const std::string& name,
                                    std::vector<ggml_backend_dev_t>& devices);

}  // namespace moe
