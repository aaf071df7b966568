#include "engine/plan/needs.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

constexpr uint64_t kSlack = 4 * MiB;  // so that a plan made within its own needs comes out no smaller

bool is_worker(const Machine& machine, size_t pool) {
    return pool != kHostPool && machine.gpus[pool - 1].worker;
}

double slots_for_a_pass(const Plan& plan, int pool) {
    uint64_t largest = 0;
    for (const Footprint::Layer& layer : plan.footprint.layers)
        largest = std::max(largest, layer.pool == pool ? layer.bytes : 0);
    return double(std::min(2 * largest, plan.pools[pool].expert_bytes));
}

// What the plan would take with every expert at hand, or with as few as will do. Given slots and tiers stay.
std::vector<double> taken_by(const Machine& machine, const Wishes& wishes, const Plan& plan, bool every_expert) {
    std::vector<double> taken(plan.pools.size());
    double streamed_to_gpus = 0;
    for (size_t i = 0; i < taken.size(); ++i) {
        if (is_worker(machine, i)) continue;
        const Plan::Pool& pool = plan.pools[i];
        const double slots = every_expert ? pool.expert_bytes : slots_for_a_pass(plan, int(i));
        const double more = wishes.share ? 0 : slots - pool.slot_bytes();
        taken[i] += pool.used + more;
        if (i == kHostPool) continue;
        const Gpu& gpu = machine.gpus[i - 1];
        taken[i] += gpu.free_bytes - pool.room;
        if (gpu.integrated) taken[kHostPool] += more;
        if (!gpu.integrated && !every_expert && wishes.may_move_experts) {  // the CPU can run them
            taken[i] -= slots;
            taken[kHostPool] += slots;
        }
        if (pool.share < 1) streamed_to_gpus += pool.expert_bytes;
    }
    const bool tier_is_open = wishes.most_tier_bytes == UINT64_MAX;
    const double tier = tier_is_open && !every_expert ? 0 : std::min<double>(streamed_to_gpus, wishes.most_tier_bytes);
    taken[kHostPool] += tier - plan.tier_bytes;
    return taken;
}

// The caches that the planner sizes grow with the share, and not with the machine.
std::vector<double> modestly(const Machine& machine, Wishes wishes, const Measure& measure, bool every_expert) {
    const bool cache_is_open = !wishes.prompt_cache_chosen && wishes.prompt_cache_bytes;
    const bool checkpoints_are_open = !std::exchange(wishes.checkpoints_chosen, true);
    if (cache_is_open) wishes.prompt_cache_bytes = 0;
    if (checkpoints_are_open) wishes.checkpoints = std::min(wishes.checkpoints, kFewestCheckpoints);
    if (!wishes.micro_batch) wishes.micro_batch = std::min(kUsualMicroBatch, wishes.batch.value_or(UINT32_MAX));
    if (!wishes.batch) wishes.batch = uint32_t(round_up(kSmallestBatch, *wishes.micro_batch));
    wishes.longest_context = std::min(wishes.longest_context, every_expert ? kAgentContext : kShortestContext);
    const Plan plan = make_plan(machine, wishes, measure);
    std::vector<double> taken = taken_by(machine, wishes, plan, every_expert);
    const int open = cache_is_open + (checkpoints_are_open && plan.footprint.checkpoint_bytes);
    taken[kHostPool] *= double(kCacheDivisor) / (kCacheDivisor - open);
    return taken;
}

}  // namespace

PoolBytes room_of(const Machine& machine, const std::vector<std::string>& devices) {
    PoolBytes room = {{devices[kHostPool], machine.usable_bytes}};
    for (size_t i = 1; i < devices.size(); ++i) {
        if (is_worker(machine, i)) continue;
        const Gpu& gpu = machine.gpus[i - 1];
        room[devices[i]] = gpu.free_bytes;
        if (gpu.integrated) room[devices[kHostPool]] += gpu.carve_out_bytes;
    }
    return room;
}

Machine with_room(Machine machine, const std::vector<std::string>& devices, const PoolBytes& room) {
    if (const auto ram = room.find(devices[kHostPool]); ram != room.end()) {
        const double part = double(ram->second) / std::max<uint64_t>(1, room_of(machine, devices).at(ram->first));
        machine.usable_bytes = ram->second;
        for (Gpu& gpu : machine.gpus) {
            gpu.carve_out_bytes = uint64_t(part * gpu.carve_out_bytes);
            if (gpu.integrated) machine.usable_bytes = minus(machine.usable_bytes, gpu.carve_out_bytes);
        }
    }
    for (size_t i = 1; i < devices.size(); ++i) {
        if (room.count(devices[i]) && !is_worker(machine, i)) machine.gpus[i - 1].free_bytes = room.at(devices[i]);
    }
    return machine;
}

Needs needs_of(const Machine& machine, const std::vector<std::string>& devices, const Wishes& wishes,
               const Measure& measure) {
    const Plan alone = make_plan(machine, wishes, measure);
    const std::vector<double> least = modestly(machine, wishes, measure, false),
                              usual = modestly(machine, wishes, measure, true),
                              most = taken_by(machine, wishes, alone, true);
    Needs needs;
    needs.sized = wishes.share.has_value();
    for (size_t i = 0; i < devices.size(); ++i) {
        needs.weight_bytes += alone.footprint.pools[i].dense + alone.pools[i].expert_bytes;
        if (is_worker(machine, i)) continue;
        needs.least[devices[i]] = uint64_t(least[i]) + kSlack;
        needs.usual[devices[i]] = uint64_t(std::max(least[i], usual[i])) + kSlack;
        needs.most[devices[i]] = uint64_t(std::max({least[i], usual[i], most[i]})) + kSlack;
    }
    return needs;
}

}  // namespace moe
