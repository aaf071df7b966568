// Which machine takes which layers.
#pragma once

#include <functional>
#include <vector>

#include "engine/base/settings.h"
#include "engine/plan/machine.h"

namespace moe {

// Of one of a machine's `devices`, which share its RAM and its drives. `own_bytes` is the device's memory besides.
Capacity capacity_of(uint64_t own_bytes, uint64_t ram_bytes, int devices, const Settings& settings,
                     double expert_bytes);

// So that each takes as long to read what it lacks; or, if all fits, so that each is as full.
std::vector<int> count_layers(const std::vector<Capacity>& machines, int layers, double layer_bytes);
std::vector<int> count_layers(const std::vector<double>& weights, int layers);

// Each layer's machine. They take turns, `runs` times, so that each can read its next layers while the others compute.
// A machine takes no layer that it lacks, and -1 stands for a layer that none has.
std::vector<int> deal_layers(const std::vector<int>& counts, int runs,
                             const std::function<bool(int machine, int layer)>& has);

}  // namespace moe
