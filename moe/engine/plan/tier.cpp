// RAM that a tier does not take is the user's.
#include <algorithm>

#include "engine/plan/plan.h"

namespace moe {
namespace {

constexpr int kSizesToTry = 64;
constexpr double kPriceOfAllRam = 0.05;  // how much faster a phase must get, for a tier of that size
constexpr double kWriteBackCost = 0.25;  // of an upload's time. Most of a write-back runs beside other work

double outside_slots(const Plan& plan) {
    double bytes = 0;
    for (size_t i = 1; i < plan.pools.size(); ++i) bytes += plan.pools[i].expert_bytes - plan.pools[i].slot_bytes();
    return bytes;
}

uint64_t tier_of(const Plan& plan) {
    return plan.tier_bytes + plan.idle_tier_bytes;
}

// What a tier holds beyond the experts without a slot is duplicates, which only spare the write-backs of
// decoding. A prompt's experts keep their places.
Speed speed_of(const Machine& machine, const Plan& plan) {
    const double duplicates = std::max(0.0, tier_of(plan) - outside_slots(plan));
    Demand demand = plan.demand;
    for (Demand::Part& part : demand.parts) {
        const double written_back = 1 - std::min(1.0, duplicates / std::max(1.0, part.in_slots * part.bytes));
        if (tier_of(plan)) part.upload_rate /= 1 + kWriteBackCost * written_back;
    }
    const Habits usual = Habits::of(Habits::Like::Usual, demand.active);
    Speed speed = estimate_speed(plan.demand, machine.drive_rate, usual);
    speed.token_s = estimate_speed(demand, machine.drive_rate, usual).token_s;
    return speed;
}

// The steps are the same on any machine, so that a larger one does no worse.
std::vector<uint64_t> sizes_below(const Plan& plan) {
    uint64_t on_gpus = 0;
    for (size_t i = 1; i < plan.pools.size(); ++i) on_gpus += plan.pools[i].expert_bytes;
    std::vector<uint64_t> sizes = {std::min(tier_of(plan), round_up(uint64_t(outside_slots(plan)), MiB))};
    for (uint64_t bytes = 0; bytes < tier_of(plan); bytes += on_gpus / kSizesToTry + 1) sizes.push_back(bytes);
    return sizes;
}

}  // namespace

// Each phase is weighed by itself, since a long prompt's compute would hide what the answers gain.
Plan with_paying_tier(const Machine& machine, Wishes wishes, Plan plan) {
    if (wishes.most_tier_bytes != UINT64_MAX || tier_of(plan) == 0) return plan;
    Footprint measured = plan.footprint;
    measured.pools[kHostPool].companions -= plan.batch * measured.hidden_per_token;
    std::vector<std::pair<Plan, Speed>> choices = {{plan, speed_of(machine, plan)}};
    for (const uint64_t bytes : sizes_below(plan)) {
        wishes.most_tier_bytes = bytes;
        Plan smaller = share_memory(machine, wishes, plan.trial, measured, plan.batch);
        smaller.context_cost = plan.context_cost;
        if (smaller.fit >= plan.fit) choices.emplace_back(smaller, speed_of(machine, smaller));
    }
    const Plan* largest = nullptr;
    for (const auto phase : {&Speed::prompt_s, &Speed::turn_s, &Speed::token_s}) {
        const auto cost = [&](const std::pair<Plan, Speed>& choice) {
            return choice.second.*phase * (1 + kPriceOfAllRam * tier_of(choice.first) / machine.usable_bytes);
        };
        const Plan& best = std::min_element(choices.begin(), choices.end(), [&](const auto& a, const auto& b) {
                               return cost(a) < cost(b);
                           })->first;
        if (!largest || tier_of(best) > tier_of(*largest)) largest = &best;
    }
    return *largest;
}

}  // namespace moe
