// From ggml's devices to the planner's description of a machine, and back.
#pragma once

#include "engine/plan/machine.h"
#include "ggml-backend.h"

namespace moe {

// This one, with these of its GPUs, and so many threads or else all. Rates that have not been measured are nominal.
Machine describe_machine(const std::vector<ggml_backend_dev_t>& gpus, int threads = 0);
// Those that a model would use, unless it is told otherwise.
std::vector<ggml_backend_dev_t> default_gpus();

// Stand-ins for another machine's GPUs, ending in null. They are good for dry loads alone, and are never freed.
std::vector<ggml_backend_dev_t> pretend_devices(const Machine& machine);

}  // namespace moe
