#include <algorithm>

#include "engine/cache/ram_tier.h"
#include "engine/plan/plan.h"
#include "engine/stream/stages.h"

namespace moe {
namespace {

constexpr uint64_t kStoreBuffers = 96 * MiB;
constexpr int kStatesBeingStored = 4;
constexpr uint64_t kSmallestTier = GiB;

// Returns the bytes to set aside. They grow smoothly with RAM, so that more of it never leaves the experts less.
double size_server_caches(const Machine& machine, const Wishes& wishes, Plan& plan) {
    const Footprint& footprint = plan.footprint;
    const uint64_t part = machine.usable_bytes / kCacheDivisor,
                   one_each = footprint.checkpoint_bytes * footprint.sequences;
    const uint64_t cache =
        wishes.prompt_cache_chosen ? wishes.prompt_cache_bytes : std::min(wishes.prompt_cache_bytes, part);
    plan.prompt_cache_bytes = round_down(cache, MiB);
    uint64_t checkpoints = wishes.checkpoints * one_each;
    if (!wishes.checkpoints_chosen) checkpoints = std::min(checkpoints, std::max(kFewestCheckpoints * one_each, part));
    plan.checkpoints = one_each ? int(checkpoints / one_each) : wishes.checkpoints;
    plan.checkpoint_bytes = plan.checkpoints * one_each;
    uint64_t kv = 0;
    for (const Footprint::Pool& pool : footprint.pools) kv += pool.kv;
    if (wishes.prompt_store)
        plan.store_bytes = std::min(kStoreBuffers, kv) + kStatesBeingStored * footprint.checkpoint_bytes;
    return double(cache + checkpoints + plan.store_bytes);
}

// With the experts on the CPU, what is left of a card holds whole layers.
void fill_cards(const Machine& machine, const Trial& trial, Footprint& footprint) {
    for (int pool = 1; pool < int(footprint.pools.size()); ++pool) {
        double room =
            machine.gpus[pool - 1].integrated || machine.gpus[pool - 1].worker ? 0 : gpu_room(machine, footprint, pool);
        for (size_t i = footprint.layers.size(); i-- > 0;) {
            Footprint::Layer& layer = footprint.layers[i];
            const bool is_wanted = i >= trial.expert_pools.size() || trial.expert_pools[i] == pool;
            if (layer.dense_pool == pool && is_wanted && (room -= layer.bytes) >= 0) layer.pool = pool;
        }
    }
}

double share_of(double room, double bytes) {
    return bytes > 0 ? std::clamp(room / bytes, 0.0, 1.0) : 1;
}

bool holds_two_like(const Plan::Pool& pool, const Footprint::Layer& layer) {
    return pool.slot_bytes() >= std::min(2 * layer.bytes, pool.expert_bytes);
}

// Each owner has its whole part of the budget, and the experts have what it does not use yet.
void lend_idle_memory(const Machine& machine, const Wishes& wishes, double outside_tier, Plan& plan) {
    const auto lend = [](Plan::Pool& pool, double bytes) {
        if (pool.expert_bytes) pool.idle_share = std::min(1 - pool.share, bytes / pool.expert_bytes);
    };
    plan.idle_ram = minus(plan.kept_bytes, kKeptAlways) + (wishes.lends_checkpoints ? plan.checkpoint_bytes : 0);
    const double ram = plan.idle_ram + plan.footprint.pools[kHostPool].growing;
    if (plan.tier_bytes && plan.tier_bytes < wishes.most_tier_bytes)
        plan.idle_tier_bytes =
            round_down(uint64_t(std::min({ram, outside_tier, double(wishes.most_tier_bytes - plan.tier_bytes)})), MiB);
    if (!plan.idle_tier_bytes) lend(plan.pools[kHostPool], ram);
    // A second GPU could not reach that memory.
    if (machine.gpus.size() == 1 && machine.gpus[0].has_sparse_memory && !machine.gpus[0].integrated)
        lend(plan.pools[1], plan.footprint.pools[1].growing);
}

// By the loader's own code, and with what a pass will ask of it.
void lay_slots_out(Plan& plan) {
    std::vector<LayerSlots> layers;
    for (const Footprint::Layer& layer : plan.footprint.layers) {
        const Placement placement{layer.pool, layer.pool == kHostPool, plan.pools[layer.pool].share};
        layers.push_back({placement, layer.experts, layer.kind, layer.bytes / layer.experts});
    }
    plan.layout = lay_out(layers, {Budget::Unit::ByDevice});
    Shape shape = plan.layout.shape(plan.footprint.top_k);
    shape.places = count_places(plan.layout, plan.tier_bytes);
    for (int layer = 0; layer < shape.layers(); ++layer) plan.reread.push_back(!has_room_for(shape, layer, layer + 1));
    if (!pass_pays(int(std::count(plan.reread.begin(), plan.reread.end(), true)), shape.layers()))
        plan.reread.assign(layers.size(), true);
}

Plan::Fit judge(const Plan& plan) {
    Plan::Fit fit = Plan::Fit::Yes;
    for (const Plan::Pool& pool : plan.pools) fit = pool.used > pool.room + 1 ? Plan::Fit::No : fit;
    const auto& layers = plan.footprint.layers;
    const bool has_pass = layers.empty() || std::count(plan.reread.begin(), plan.reread.end(), false);
    for (size_t i = 0; i < layers.size(); ++i) {
        const Plan::Pool& pool = plan.pools[layers[i].pool];
        // A stage can wait in the tier instead.
        const bool has_tier = layers[i].pool != kHostPool && plan.tier_bytes >= 2 * layers[i].bytes &&
                              2 * pool.slot_bytes() >= layers[i].bytes;
        if (!has_pass || (!has_tier && !holds_two_like(pool, layers[i]))) fit = std::min(fit, Plan::Fit::Cramped);
        if (pool.slot_bytes() * layers[i].experts < layers[i].bytes) fit = Plan::Fit::No;
    }
    return fit;
}

}  // namespace

int Plan::experts() const {
    int count = 0;
    for (const Footprint::Layer& layer : footprint.layers) count += layer.experts;
    return count;
}

Arrangement Plan::arrangement() const {
    Arrangement made{trial.gpu_layers, trial.experts_on_cpu, {}};
    for (const Footprint::Layer& layer : footprint.layers) made.expert_pools.push_back(layer.pool);
    return made;
}

int Plan::slots() const {
    return fit == Fit::No ? 0 : layout.slots();
}

const Gpu* first_gpu(const Machine& machine) {
    const auto found =
        std::find_if(machine.gpus.begin(), machine.gpus.end(), [](const Gpu& gpu) { return !gpu.worker; });
    return found == machine.gpus.end() ? nullptr : &*found;
}

// The host's weights and scratch are pinned, which an integrated GPU pays for out of its own limit.
double gpu_room(const Machine& machine, const Footprint& footprint, int pool) {
    const Gpu& gpu = machine.gpus[pool - 1];
    const Footprint::Pool& host = footprint.pools[kHostPool];
    return double(gpu.free_bytes) - gpu.margin_bytes - footprint.pools[pool].total() -
           (gpu.integrated && &gpu == first_gpu(machine) ? host.dense + host.compute : 0);
}

Plan share_memory(const Machine& machine, const Wishes& wishes, const Trial& trial, Footprint measured,
                  uint32_t batch) {
    if (trial.experts_on_cpu) fill_cards(machine, trial, measured);
    measured.pools[kHostPool].companions += batch * measured.hidden_per_token;
    Plan plan;
    plan.trial = trial;
    plan.footprint = std::move(measured);
    plan.batch = batch;
    const Footprint& footprint = plan.footprint;
    std::vector<Plan::Pool>& pools = plan.pools;
    pools.resize(footprint.pools.size());
    for (const Footprint::Layer& layer : footprint.layers) pools[layer.pool].expert_bytes += layer.bytes;
    Plan::Pool& host = pools[kHostPool];
    const auto integrated = [&](size_t pool) { return machine.gpus[pool - 1].integrated; };

    // Unified memory is charged to the GPU's own limit and to RAM.
    host.room = double(machine.usable_bytes);
    double ram = host.room - size_server_caches(machine, wishes, plan) - footprint.program_bytes -
                 footprint.pools[kHostPool].total();
    double experts_in_ram = double(host.expert_bytes);
    bool all_fit = !trial.experts_on_cpu && wishes.share.value_or(1) >= 1;
    for (size_t i = 1; i < pools.size(); ++i) {
        const double room = gpu_room(machine, footprint, int(i));
        pools[i].room = double(machine.gpus[i - 1].free_bytes) - machine.gpus[i - 1].margin_bytes;
        pools[i].used = pools[i].room - room;
        pools[i].share = share_of(room, pools[i].expert_bytes);
        all_fit &= pools[i].share >= 1 && !machine.gpus[i - 1].worker;
        if (!integrated(i)) continue;
        host.room += machine.gpus[i - 1].carve_out_bytes;
        ram += double(machine.gpus[i - 1].carve_out_bytes) - footprint.pools[i].total();
        experts_in_ram += pools[i].expert_bytes;
    }
    plan.resident = all_fit && ram >= experts_in_ram;
    if (!plan.resident && batch > trial.micro_batch) ram -= plan.kept_bytes = batch * footprint.kept_per_token;

    double on_gpus = 0, in_gpu_slots = 0;
    const double ram_share = share_of(ram, experts_in_ram);
    for (size_t i = 1; i < pools.size(); ++i) {
        if (integrated(i)) pools[i].share = std::min(pools[i].share, ram_share);
        const std::optional<Capacity>& worker = machine.gpus[i - 1].worker;
        pools[i].share = worker ? std::min(pools[i].share, worker->share_of(pools[i].expert_bytes))
                                : wishes.share.value_or(pools[i].share);
        pools[i].used += pools[i].slot_bytes();
        if (worker) continue;
        ram -= integrated(i) ? pools[i].slot_bytes() : 0;
        on_gpus += pools[i].share < 1 ? pools[i].expert_bytes : 0;
        in_gpu_slots += pools[i].share < 1 ? pools[i].slot_bytes() : 0;
    }
    // RAM goes to whichever has less of its experts at hand: the CPU's slots, or the GPUs' slots with the tier.
    const double even = share_of(ram + in_gpu_slots, host.expert_bytes + on_gpus);
    const double tier_claim = std::clamp(even * on_gpus - in_gpu_slots, 0.0, double(wishes.most_tier_bytes));
    host.share = wishes.share.value_or(share_of(ram - tier_claim, host.expert_bytes));
    ram -= host.slot_bytes();
    // With a copy of what is in the slots too, the tier never has to write back.
    plan.spare_ram = uint64_t(std::clamp(ram, 0.0, on_gpus));
    const bool worth_it = plan.spare_ram >= std::min(kSmallestTier, wishes.most_tier_bytes);
    plan.tier_bytes = worth_it ? round_down(std::min(plan.spare_ram, wishes.most_tier_bytes), MiB) : 0;
    host.used = host.room - ram + plan.tier_bytes;
    plan.pinnable_bytes = UINT64_MAX;
    for (size_t i = 1; i < pools.size(); ++i) {
        const Footprint::Pool& pinned = footprint.pools[kHostPool];
        plan.pinnable_bytes = std::min(plan.pinnable_bytes, minus(machine.gpus[i - 1].pinnable_bytes,
                                                                  pinned.dense + pinned.compute + plan.kept_bytes));
    }
    if (wishes.lends && !plan.resident) lend_idle_memory(machine, wishes, on_gpus - plan.tier_bytes, plan);
    lay_slots_out(plan);
    plan.fit = judge(plan);
    plan.demand = demand_of(machine, plan);
    const Habits usual = Habits::of(Habits::Like::Usual, plan.demand.active);
    plan.seconds = estimate_speed(plan.demand, machine.drive_rate, usual).conversation_s;
    return plan;
}

}  // namespace moe
