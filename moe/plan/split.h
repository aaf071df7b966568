// Which machine takes which layers.
#pragma once

#include <functional>
#include <vector>

namespace moe {

// It follows from a machine's size and settings, not from what is free at the moment, so a restart keeps its split.
struct Capacity {
    double bytes = 0;  // for layers in memory
    double share = 0;  // if not 0, that part of its layers instead, however many they are
    double drive_rate = 0;

    double share_of(double layer_bytes) const;
};

// So that each takes as long to read what it lacks; or, if all fits, so that each is as full.
std::vector<int> count_layers(const std::vector<Capacity>& machines, int layers, double layer_bytes);
std::vector<int> count_layers(const std::vector<double>& weights, int layers);

// Each layer's machine. They take turns, `runs` times, so that each can read its next layers while the others compute.
// A machine takes no layer that it lacks, and -1 stands for a layer that none has.
std::vector<int> deal_layers(const std::vector<int>& counts, int runs,
                             const std::function<bool(int machine, int layer)>& has);

}  // namespace moe
