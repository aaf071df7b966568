// What the planner knows of a machine. Rates are in bytes or operations a second, and need only be roughly right.
#pragma once

#include <map>
#include <optional>

#include "engine/base/text.h"

namespace moe {

constexpr double kThreadRate = 60e9;

// It follows from a machine's size and settings, not from what is free at the moment, so a restart keeps its split.
struct Capacity {
    double bytes = 0;  // for layers in memory
    double share = 0;  // if not 0, that part of its layers instead, however many they are
    double drive_rate = 0;

    double share_of(double layer_bytes) const {
        return share > 0 ? share : layer_bytes > bytes ? bytes / layer_bytes : 1;
    }
};

struct Gpu {
    std::string name;
    uint64_t free_bytes = 0;       // that it may allocate
    bool integrated = false;       // so that comes out of RAM
    uint64_t carve_out_bytes = 0;  // but for this part, which the firmware has set aside
    bool watchdog = false;         // its driver ends a long dispatch
    uint64_t pinnable_bytes = UINT64_MAX;
    double memory_rate = 400e9, compute_rate = 25e12, bus_rate = 16e9;
    std::optional<Capacity> worker = {};  // it is another machine, with its own RAM and drive
};

struct Machine {
    uint64_t usable_bytes = 0;   // of RAM
    uint64_t reserve_bytes = 0;  // available besides, and left to the desktop
    int threads = 1;
    double memory_rate = 50e9, drive_rate = 3.5e9;
    std::vector<Gpu> gpus = {};
};

// With a desktop running.
const std::map<std::string, Machine>& built_in_machines();

}  // namespace moe
