#include <algorithm>

#include "engine/cache/ram_tier.h"
#include "engine/plan/plan.h"

namespace moe {
namespace {

constexpr double kOperationsPerByte = 3.5;  // of 4.5-bit weights
constexpr double kPageableRate = 8e9;       // the CPU copies those bytes
constexpr double kCopyRate = 5e9;           // and waits for each expert, where a GPU runs a prompt from RAM slots
// For each layer of a batch on a GPU: its small kernels, a hand-over, and the way to the CPU's experts and back.
constexpr double kLaunchS = 80e-6, kHandOverS = 100e-6, kCrossingS = 600e-6;
constexpr double kCutS = 400e-6;
constexpr double kCellsAhead = 2048, kCheckpoints = 8;  // that the conversation has claimed

Rates completed(Rates rates) {
    if (!rates.batch_rate) rates.batch_rate = rates.memory_rate / 3;
    if (!rates.attention_rate) rates.attention_rate = rates.compute_rate;
    return rates;
}

// Of a pool's experts, by their layers.
double share_where(const Footprint& footprint, int pool, const std::function<bool(size_t layer)>& holds) {
    double all = 0, with = 0;
    for (size_t i = 0; i < footprint.layers.size(); ++i) {
        if (footprint.layers[i].pool != pool) continue;
        all += footprint.layers[i].bytes;
        with += holds(i) ? footprint.layers[i].bytes : 0;
    }
    return with / all;
}

// What the conversation leaves to the experts, of the memory that is idle at the start.
struct InUse {
    InUse(const Plan& plan) {
        const Footprint& footprint = plan.footprint;
        const double unused =
            std::max(0.0, 1 - (conversation_tokens(footprint.sequence_context) + kCellsAhead) / footprint.context);
        const double ram =
            std::max(0.0, plan.idle_ram + unused * footprint.pools[kHostPool].growing -
                              std::min<double>(plan.checkpoint_bytes, kCheckpoints * footprint.checkpoint_bytes));
        tier_bytes = plan.tier_bytes + std::min<double>(plan.idle_tier_bytes, ram);
        for (size_t i = 0; i < plan.pools.size(); ++i) {
            const Plan::Pool& pool = plan.pools[i];
            const double idle = i == kHostPool ? ram : unused * footprint.pools[i].growing;
            shares.push_back(pool.share +
                             (pool.idle_share > 0 ? std::min(pool.idle_share, idle / pool.expert_bytes) : 0));
        }
    }

    std::vector<double> shares;  // of each pool's experts, in slots
    double tier_bytes;
};

double largest_layer(const Footprint& footprint, int pool) {
    uint64_t bytes = 0;
    for (const Footprint::Layer& layer : footprint.layers)
        bytes = std::max(bytes, layer.pool == pool ? layer.bytes : 0);
    return double(bytes);
}

}  // namespace

Demand demand_of(const Machine& machine, const Plan& plan) {
    const Footprint& footprint = plan.footprint;
    const bool one_pass = footprint.kept_per_token && std::count(plan.reread.begin(), plan.reread.end(), false);
    Demand demand;
    demand.active = footprint.layers.empty() ? 1 : double(footprint.top_k) / footprint.layers[0].experts;
    demand.context = footprint.sequence_context;
    demand.micro_batch = plan.trial.micro_batch;
    demand.pass_tokens = one_pass ? plan.batch : plan.trial.micro_batch;
    const InUse in_use(plan);
    double outside_slots = 0;
    for (size_t i = 1; i < plan.pools.size(); ++i)
        outside_slots += machine.gpus[i - 1].worker ? 0 : plan.pools[i].expert_bytes * (1 - in_use.shares[i]);
    const double tier_share = outside_slots > 0 ? std::min(1.0, in_use.tier_bytes / outside_slots) : 0;
    const double pinned = outside_slots > 0 ? std::min(1.0, plan.pinnable_bytes / outside_slots) : 1;

    for (int i = 0; i < int(plan.pools.size()); ++i) {
        const bool host = i == kHostPool;
        // Upstream runs a prompt's CPU layers on the first GPU, from a copy for each micro-batch.
        const Gpu* gpu = host ? first_gpu(machine) : &machine.gpus[i - 1];
        const Rates own = completed(host ? machine.cpu_rates() : gpu->rates),
                    prompts = gpu ? completed(gpu->rates) : own;
        const Footprint::Pool& rest = footprint.pools[i];
        const double experts = plan.pools[i].expert_bytes, share = in_use.shares[i];
        const double dense = double(minus(rest.dense, rest.looked_up)), weights = dense + demand.active * experts;
        demand.token_s += weights / own.memory_rate;
        demand.experts_s += demand.active * experts / own.memory_rate;
        demand.token_context_s += rest.kv / own.memory_rate / footprint.context + rest.attention / own.attention_rate;
        demand.prompt_s += kOperationsPerByte * weights / prompts.compute_rate;
        demand.prompt_context_s += rest.attention / prompts.attention_rate;
        demand.micro_batch_s +=
            (dense + (host && gpu ? rest.kv : 0)) / (host && gpu ? prompts.bus_rate : own.batch_rate);
        if (experts == 0) continue;

        Demand::Part& part = demand.parts.emplace_back(Demand::Part{experts, share, share});
        part.batch_rate = host && gpu ? 1 / (1 / prompts.batch_rate + 1 / kCopyRate) : own.batch_rate;
        part.overlaps = host;
        part.reread = share_where(footprint, i, [&](size_t layer) { return bool(plan.reread[layer]); });
        if (!host && gpu->worker) part.drive_rate = gpu->worker->drive_rate;
        if (host || gpu->worker) continue;
        const double places = (1 - share) * tier_share;
        part.at_hand += places - (tier_share < 1 ? std::min(share, places / kPlacesForADuplicate) : 0);
        part.upload_rate = 1 / (pinned / own.bus_rate + (1 - pinned) / kPageableRate);
        if (gpu->has_twin && places > 0)
            part.for_cpu =
                share_where(footprint, i, [&](size_t layer) { return footprint.layers[layer].has_twin_types; });
        if (part.for_cpu) part.cpu_rate = machine.rates.memory_rate;
        const double layer = largest_layer(footprint, i), stages = std::min(2 * layer, experts);
        part.stage_room = std::min(1.0, share * experts / stages);
        if (gpu == first_gpu(machine) && !gpu->integrated && share < 1 && footprint.live_per_token)
            demand.shelved_tokens =
                std::max(0.0, std::min(share * experts - stages, plan.pools[i].share * experts - layer)) /
                footprint.live_per_token;
    }
    for (const Footprint::Layer& layer : footprint.layers) {
        if (layer.dense_pool == kHostPool) continue;
        const double latency = kLaunchS + (layer.pool == kHostPool ? kCrossingS : plan.resident ? 0 : kHandOverS);
        demand.token_s += latency;
        demand.micro_batch_s += latency + (plan.kept_bytes ? kCutS : 0);
        if (plan.kept_bytes)
            demand.carried_s += footprint.live_per_token / machine.gpus[layer.dense_pool - 1].rates.bus_rate;
    }
    return demand;
}

}  // namespace moe
