#include <algorithm>
#include <cmath>

#include "engine/plan/plan.h"

namespace moe {
namespace {

constexpr double kPromptTokens = 30'000, kDecodeTokens = 3'000;
constexpr double kUsualContext = 16'384;
constexpr double kOperationsPerByte = 3.5;  // of 4.5-bit weights
constexpr double kPageableRate = 8e9;       // the CPU copies those bytes
// Larger batches hold other clients up, so each doubling has to gain this much.
constexpr double kMicroBatchCost = 0.02, kBatchCost = 0.002;

// Between the best and the worst of the recorded models.
double miss_rate(double share) {
    share = std::min(share, 1.0);
    return (1 - share) * (1 - share) / (1 + 4 * share);
}

}  // namespace

void estimate_speed(const Machine& machine, Plan& plan) {
    const Footprint& footprint = plan.footprint;
    const double active = footprint.layers.empty() ? 0 : double(footprint.top_k) / footprint.layers[0].experts;
    const double micro_batch = plan.trial.micro_batch;
    double outside_slots = 0;
    for (size_t i = 1; i < plan.pools.size(); ++i)
        outside_slots += machine.gpus[i - 1].worker ? 0 : plan.pools[i].expert_bytes * (1 - plan.pools[i].share);
    const double tier_share = outside_slots > 0 ? std::min(1.0, plan.tier_bytes / outside_slots) : 0;
    const double pinned = outside_slots > 0 ? std::min(1.0, plan.pinnable_bytes / outside_slots) : 1;

    double decode = 0, fetch = 0, compute = 0, drive_pass = 0, bus_pass = 0, workers_pass = 0;
    for (size_t i = 0; i < plan.pools.size(); ++i) {
        const bool host = i == kHostPool;
        // Upstream runs a prompt's CPU layers on the first GPU, from a copy for each micro-batch.
        const Gpu* gpu = host ? first_gpu(machine) : &machine.gpus[i - 1];
        const bool worker = gpu && gpu->worker;
        const double drive_rate = worker ? gpu->worker->drive_rate : machine.drive_rate;
        const double experts = plan.pools[i].expert_bytes, share = plan.pools[i].share,
                     dense = footprint.pools[i].dense;
        const double at_hand = host || worker ? share : share + (1 - share) * tier_share;
        const double kv = footprint.pools[i].kv * std::min(1.0, kUsualContext / footprint.context);
        const double memory_rate = host ? machine.memory_rate : gpu->memory_rate;
        decode += (dense + kv + active * experts) / memory_rate;
        fetch += active * experts * miss_rate(at_hand) / drive_rate;
        compute += kOperationsPerByte * (dense + active * experts) /
                       (gpu ? gpu->compute_rate : machine.threads * kThreadRate) +
                   (dense + kv + experts) / (host && gpu ? gpu->bus_rate : memory_rate) / micro_batch;
        const double pass = experts * (1 - at_hand) / drive_rate;
        worker ? workers_pass = std::max(workers_pass, pass) : drive_pass += pass;
        if (host || worker) continue;
        const double upload = std::min(1 / machine.drive_rate, pinned / gpu->bus_rate + (1 - pinned) / kPageableRate);
        fetch += active * experts * (miss_rate(share) - miss_rate(at_hand)) * upload;
        bus_pass += experts * (1 - share) * upload;
    }
    const bool one_pass = footprint.kept_per_token && plan.fit == Plan::Fit::Yes;
    const double prompt =
        std::max(compute, std::max({drive_pass, bus_pass, workers_pass}) / (one_pass ? plan.batch : micro_batch));
    plan.decode_compute = decode;
    plan.prompt_compute = compute;
    plan.seconds = (kPromptTokens * prompt + kDecodeTokens * (decode + fetch)) *
                   (1 + kMicroBatchCost * std::abs(std::log2(micro_batch / 512)) + kBatchCost * std::log2(plan.batch));
}

}  // namespace moe
