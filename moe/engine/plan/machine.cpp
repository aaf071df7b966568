#include "engine/plan/machine.h"

#include "engine/os/memory.h"

namespace moe {
namespace {

Machine with_ram(uint64_t gib, int threads, double memory_rate, double drive_rate, std::vector<Gpu> gpus) {
    const HostMemory memory{gib * GiB, (gib - 3) * GiB, false};
    return {memory.usable(), memory.reserve(), threads, memory_rate, drive_rate, std::move(gpus)};
}

Gpu strix_halo(uint64_t gtt_gib) {
    return {"Radeon 8060S", gtt_gib * GiB, true, 0, true, 0, 215e9, 15e12, 8e9};
}

Gpu nvidia(uint64_t gib, double memory_rate, double compute_rate) {
    return {"GeForce", gib * GiB - 512 * MiB, false, 0, false, UINT64_MAX, memory_rate, compute_rate, 20e9};
}

}  // namespace

// GTT is half of RAM unless the user raises it.
const std::map<std::string, Machine>& built_in_machines() {
    static const std::map<std::string, Machine> machines = {
        {"strix-halo-128", with_ram(128, 16, 110e9, 5e9, {strix_halo(62)})},
        {"strix-halo-128-tuned", with_ram(128, 16, 110e9, 5e9, {strix_halo(120)})},
        {"nvidia-8-32", with_ram(32, 8, 50e9, 3.5e9, {nvidia(8, 270e9, 15e12)})},
        {"nvidia-12-32", with_ram(32, 8, 50e9, 3.5e9, {nvidia(12, 450e9, 25e12)})},
        {"nvidia-24-32", with_ram(32, 8, 50e9, 3.5e9, {nvidia(24, 900e9, 50e12)})},
        {"amd-16-32", with_ram(32, 8, 50e9, 3.5e9,
                               {{"Radeon", 15 * GiB + 512 * MiB, false, 0, true, 13 * GiB, 600e9, 25e12, 20e9}})},
        {"laptop-16", with_ram(16, 6, 40e9, 2.5e9, {})},
    };
    return machines;
}

}  // namespace moe
