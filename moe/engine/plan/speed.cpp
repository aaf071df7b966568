#include "engine/plan/speed.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace moe {
namespace {

constexpr double kPromptTokens = 28'000, kTurns = 2, kTurnTokens = 400, kDecodeTokens = 288;
constexpr double kExposedOnCpu = 0.85;  // of a decoded token's reads. The rest hides behind the hits' compute
// Of the shorter of a prompt's compute and its fetching, where they overlap and where a layer waits for all its own.
constexpr double kExposedBeside = 0.15, kExposedBefore = 0.8;
// The CPU and the bus share whole parts, and each waits for the other. In a layer that reads, they work meanwhile.
constexpr double kSharedEfficiency = 0.75, kHiddenByReads = 0.4;
// Larger batches hold other clients up, so each doubling counts as that much slower.
constexpr double kMicroBatchCost = 0.01, kBatchCost = 0.002;
constexpr double kSteepness = 0.75;
// By the tokens drafted: how far a step advances, and its experts and misses in tokens' worth, as Strata reports them.
struct Window {
    double advance, experts;
};
constexpr Window kWindows[] = {{1.71, 1.75}, {2.21, 2.4}, {2.57, 3.05}};
constexpr double kDraftingShare = 0.35;  // of a token's compute, for each drafted one: the head, and a wider batch

// Of all the experts: those that are used and not held, if what is held is the likeliest.
double missing(double used, double held) {
    return used * (1 - held) * (1 - 0.6 * (1 - used) * held);
}

// Of all the experts, for each further micro-batch. One that the slots cannot hold keeps little of what they had.
double uploaded_again(double used_by_one, double used, double room) {
    const double beyond_stage = used * missing(used_by_one / used, std::min(1.0, room / used));
    return std::max(beyond_stage, std::clamp(2 * (used_by_one - room), 0.0, used_by_one));
}

double prompt_seconds(const Demand& demand, double drive_rate, const Habits& habits, double tokens, double before) {
    const double micro_batches = std::ceil(tokens / demand.micro_batch),
                 passes = std::ceil(tokens / demand.pass_tokens);
    const double used_by_one = habits.used(tokens / micro_batches), used = habits.used(tokens / passes);
    double compute = tokens * (demand.prompt_s + demand.prompt_context_s * (before + tokens / 2)) +
                     micro_batches * demand.micro_batch_s;
    const double carried = micro_batches > passes ? std::max(0.0, tokens - passes * demand.shelved_tokens) : 0;
    double reads = 0, elsewhere = 0, uploads = carried * demand.carried_s, exposed = kExposedBeside;
    // Without slots to spare for trays, the compute waits for both ways.
    if (demand.shelved_tokens < kTrays * demand.micro_batch) compute += 2 * std::exchange(uploads, 0);
    for (const Demand::Part& part : demand.parts) {
        if (part.batch_rate) compute += micro_batches * used_by_one * part.bytes / part.batch_rate;
        const double again = missing(used, part.at_hand);
        const double read = part.bytes * ((before > 0 || part.in_slots >= 1 ? again : used) + (passes - 1) * again +
                                          part.reread * (micro_batches - passes) * missing(used_by_one, part.at_hand));
        part.drive_rate ? elsewhere = std::max(elsewhere, read / part.drive_rate) : reads += read / drive_rate;
        if (!part.overlaps && passes == micro_batches) exposed = kExposedBefore;
        if (!part.upload_rate) continue;
        uploads += part.bytes * passes * missing(used, part.in_slots) / part.upload_rate;
        compute += part.bytes * (micro_batches - passes) * uploaded_again(used_by_one, used, part.stage_room) /
                   part.upload_rate;
    }
    const double fetching = std::max({reads, elsewhere, uploads});
    return std::max(compute, fetching) + exposed * std::min(compute, fetching);
}

double token_seconds(const Demand& demand, double drive_rate, const Habits& habits, double before) {
    double seconds = demand.token_s + demand.token_context_s * before;
    for (const Demand::Part& part : demand.parts) {
        const double rate = part.drive_rate ? part.drive_rate : drive_rate, from_drive = habits.missed(part.at_hand);
        const double uploaded = part.upload_rate ? habits.missed(part.in_slots) - from_drive : 0;
        const double bus_rate = std::max(part.upload_rate, rate),
                     shared_rate = std::max(bus_rate, kSharedEfficiency * (part.upload_rate + part.cpu_rate));
        const double reads = from_drive / rate, shared = uploaded / shared_rate;
        const double from_ram = part.for_cpu * (shared - kHiddenByReads * std::min(reads, shared)) +
                                (1 - part.for_cpu) * uploaded / bus_rate;
        seconds += (part.overlaps ? kExposedOnCpu : 1) * demand.active * part.bytes * (reads + from_ram);
    }
    return seconds;
}

void weigh_drafts(const Demand& demand, Speed& speed) {
    const double compute = demand.token_s + demand.token_context_s * speed.prompt_tokens;
    const double by_experts = speed.token_s - compute + demand.experts_s;
    for (int drafted = 1; drafted <= int(std::size(kWindows)); ++drafted) {
        const auto [advance, experts] = kWindows[drafted - 1];
        const double step_s =
            speed.token_s + (experts - 1) * by_experts + drafted * (kDraftingShare * compute + demand.prompt_s);
        if (const double gain = advance * speed.token_s / step_s; gain > speed.draft_gain)
            speed.drafted = drafted, speed.draft_gain = gain;
    }
}

}  // namespace

double conversation_tokens(double context) {
    return std::min(context, kPromptTokens + kTurns * kTurnTokens + kDecodeTokens);
}

double Habits::used_share(double picks, double spread) {
    return std::min(picks, 1 / (1 + std::pow(spread / picks, kSteepness)));
}

double Habits::spread_of(double picks, double used) {
    return picks * std::pow(1 / used - 1, 1 / kSteepness);
}

// The curves follow the default policy's simulated miss rates.
Habits Habits::of(Like like, double active) {
    const double skew = like == Like::Best ? 20 : like == Like::Usual ? 6 : 0.5;
    const double spread = like == Like::Best ? 5 : like == Like::Usual ? 3.5 : 1;
    return {[skew](double share) { return share >= 1 ? 0 : (1 - share) * (1 - share) / (1 + skew * share); },
            [spread, active](double tokens) { return used_share(tokens * active, spread); }};
}

Speed estimate_speed(const Demand& demand, double drive_rate, const Habits& habits) {
    Speed speed;
    const double tokens = speed.prompt_tokens = std::clamp(0.875 * demand.context, 1.0, kPromptTokens);
    speed.prompt_s = prompt_seconds(demand, drive_rate, habits, tokens, 0) *
                     (1 + kMicroBatchCost * std::abs(std::log2(demand.micro_batch / 512)) +
                      kBatchCost * std::log2(demand.pass_tokens));
    speed.turn_s = prompt_seconds(demand, drive_rate, habits, kTurnTokens, tokens);
    speed.token_s = token_seconds(demand, drive_rate, habits, tokens);
    speed.conversation_s = speed.prompt_s + kTurns * speed.turn_s + kDecodeTokens * speed.token_s;
    weigh_drafts(demand, speed);
    return speed;
}

}  // namespace moe
