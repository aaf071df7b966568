// The planner's properties, on models that are formulas. tests/planning/test_plan.py puts real headers to it.
#include "cluster/split.h"
#include "engine/plan/needs.h"
#include "tests/support.h"

using namespace moe;
using namespace moe::test;

namespace {

struct Model {
    int layers, experts;
    uint64_t expert_bytes, dense_bytes, kv_per_token;
    uint64_t live_per_token = 24 << 10, checkpoint_bytes = 0;

    Footprint measure(const Machine& machine, const Trial& trial) const {
        Footprint footprint;
        footprint.pools.resize(1 + machine.gpus.size());
        footprint.blocks = layers + 1;
        footprint.top_k = 8;
        footprint.context = footprint.sequence_context = trial.context;
        footprint.live_per_token = live_per_token;
        footprint.kept_per_token = live_per_token + (8 << 10);
        footprint.checkpoint_bytes = checkpoint_bytes;
        footprint.program_bytes = 400 * MiB;
        const int on_gpu = machine.gpus.empty() ? 0 : trial.gpu_layers.value_or(layers);
        for (int layer = 0; layer < layers; ++layer) {
            const int pool = layer >= layers - on_gpu;
            footprint.pools[pool].dense += dense_bytes / layers;
            footprint.pools[pool].growing = footprint.pools[pool].kv += kv_per_token * trial.context / layers;
            footprint.pools[pool].attention += 8192;
            footprint.layers.push_back({trial.experts_on_cpu ? kHostPool : pool, pool, experts, expert_bytes / layers});
        }
        footprint.pools.back().compute += trial.micro_batch * (600 << 10);
        footprint.pools[kHostPool].compute += 2ull * trial.micro_batch * trial.context;
        return footprint;
    }

    static Wishes open_wishes() {
        Wishes wishes;
        wishes.longest_context = 262144;
        wishes.may_move_layers = wishes.may_move_experts = wishes.prompt_store = true;
        wishes.lends = wishes.lends_checkpoints = true;
        wishes.checkpoints = 32;
        wishes.most_tier_bytes = UINT64_MAX;
        return wishes;
    }

    Plan plan(const Machine& machine, std::optional<uint32_t> context = {},
              std::optional<uint32_t> micro_batch = {}) const {
        Wishes wishes = open_wishes();
        wishes.context = context;
        wishes.micro_batch = micro_batch;
        return make_plan(machine, wishes, [&](const Trial& trial) { return measure(machine, trial); });
    }
};

constexpr uint64_t GB = 1'000'000'000;
const Model kModels[] = {{48, 128, 17 * GB, 1 * GB, 96 << 10},
                         {36, 128, 59 * GB, 2 * GB, 36 << 10},
                         {48, 512, 106 * GB, 5 * GB, 24 << 10},
                         {92, 160, 191 * GB, 9 * GB, 368 << 10},
                         {48, 512, 79 * GB, 1 * GB, 12 << 10, 85 << 10, 110 * MiB},
                         {48, 512, 79 * GB, 1 * GB, 48 << 10}};

// Any built-in machine, with other sizes and another bus.
Machine draw_machine(std::minstd_rand& random, int least_ram_gib, int least_vram_gib) {
    Machine machine = std::next(built_in_machines().begin(), random() % built_in_machines().size())->second;
    machine.usable_bytes = least_ram_gib * GiB + random() % 480 * GiB / 4;
    for (Gpu& gpu : machine.gpus) {
        gpu.free_bytes = least_vram_gib * GiB + random() % (random() % 2 ? 40 : 184) * GiB / 4;
        gpu.rates.bus_rate = 3e9 * (1 + random() % 17);
    }
    return machine;
}

// Its RAM, its VRAM or its bus.
Machine with_one_scaled(Machine machine, double factor, std::minstd_rand& random) {
    const auto scale = [&](auto& value) { value = std::decay_t<decltype(value)>(value * factor); };
    const int which = machine.gpus.empty() ? 0 : random() % 3;
    which == 0   ? scale(machine.usable_bytes)
    : which == 1 ? scale(machine.gpus[0].free_bytes)
                 : scale(machine.gpus[0].rates.bus_rate);
    return machine;
}

void check_pools(const Machine& machine, const Plan& plan) {
    bool wants_ram = false;
    for (size_t i = 0; i < plan.pools.size(); ++i) {
        const Plan::Pool& pool = plan.pools[i];
        CAPTURE(i);
        CHECK(pool.used <= pool.room + 1);
        wants_ram |= pool.slot_bytes() + plan.tier_bytes + MiB < pool.expert_bytes;
        if (i == kHostPool || machine.gpus[i - 1].integrated || plan.resident) continue;
        // Beside experts on the CPU, a card is filled a whole layer at a time.
        const Footprint::Pool& dense = plan.footprint.pools[i];
        const double layer = plan.footprint.layers[0].bytes + (dense.dense + dense.kv) / 2.0;
        if (pool.share < 1 || plan.pools[kHostPool].expert_bytes) CHECK(pool.room - pool.used < layer);
    }
    const bool could_be_tier = plan.pools.size() > 1 && plan.pools[1].expert_bytes;
    if (wants_ram && !could_be_tier) CHECK(plan.pools[kHostPool].room - plan.pools[kHostPool].used <= GiB + MiB);
}

}  // namespace

TEST_CASE("every built-in machine fills its pools, and overdraws none") {
    for (const auto& entry : built_in_machines()) {
        for (const Model& model : kModels) {
            INFO(entry.first, " with ", model.expert_bytes / GB, " GB");
            const Plan plan = model.plan(entry.second);
            if (plan.fit == Plan::Fit::No) {
                CHECK((entry.first == "laptop-16" && &model == kModels + 3));
                continue;
            }
            check_pools(entry.second, plan);
            for (const uint32_t context : {32768, 65536}) {
                const Plan given = model.plan(entry.second, context);
                if (given.fit == Plan::Fit::Yes && given.seconds < 1.3 * plan.seconds)
                    CHECK(plan.trial.context >= context);
            }
            if (plan.trial.context > 32768)
                CHECK(plan.context_cost == doctest::Approx(plan.seconds / model.plan(entry.second, 32768).seconds));
        }
    }
}

TEST_CASE("more VRAM, more RAM or a wider bus never gives a slower plan, unless it buys context") {
    std::minstd_rand random(1);
    int compared = 0;
    for (int round = 0; round < rounds(600); ++round) {
        const Machine machine = draw_machine(random, 4, 2),
                      larger = with_one_scaled(machine, 1 + std::pow(0.5, random() % 8), random);
        const Model& model = kModels[random() % std::size(kModels)];
        const std::optional<uint32_t> context = random() % 2 ? std::optional(4096u << random() % 6) : std::nullopt;
        const Plan before = model.plan(machine, context), after = model.plan(larger, context);
        CAPTURE(round);
        REQUIRE(after.fit >= before.fit);
        if (after.fit != Plan::Fit::No) check_pools(larger, after);
        const uint32_t had = before.trial.context;
        if (before.fit != Plan::Fit::Yes || (had < after.trial.context && had < kShortContext)) continue;
        const double for_context = had >= after.trial.context ? 1
                                   : had >= kAgentContext     ? 1.02
                                   : had > kShortContext      ? 1.33
                                                              : 2;
        // Beside experts on the CPU, a GPU takes every layer that it can, even where that gains nothing.
        const double for_layers = after.trial.experts_on_cpu || before.trial.experts_on_cpu ? 1.3 : 1 + 1e-6;
        const auto tier = [](const Plan& plan) { return plan.tier_bytes + plan.idle_tier_bytes; };
        const double for_tier = tier(after) < tier(before) ? 1.02 : 1;
        CHECK(after.seconds <= before.seconds * for_context * for_layers * for_tier);
        ++compared;
    }
    CHECK(compared > 300);
}

TEST_CASE("a little less of any never gives a much slower plan") {
    std::minstd_rand random(2);
    int compared = 0;
    for (int round = 0; round < rounds(600); ++round) {
        const Machine machine = draw_machine(random, 12, 7), smaller = with_one_scaled(machine, 0.98, random);
        const Model& model = kModels[random() % std::size(kModels)];
        const Plan before = model.plan(machine), after = model.plan(smaller);
        CAPTURE(round);
        if (after.fit != Plan::Fit::Yes) continue;
        // Where even the context has had to give way, the next step may be to halve the micro-batch.
        CHECK(after.seconds <= before.seconds * (before.trial.context >= kAgentContext ? 1.3 : 2.5));
        ++compared;
    }
    CHECK(compared > 300);
}

TEST_CASE("a long context costs next to nothing where its memory can be lent") {
    Machine machine = named_machine("nvidia-12-48").value();
    const auto cost = [&] {
        return kModels[5].plan(machine, 131072).seconds / kModels[5].plan(machine, 32768).seconds;
    };
    CHECK(cost() < 1.02);
    machine.gpus[0].has_sparse_memory = false;
    CHECK(cost() > 1.05);
}

TEST_CASE("a draft pays where compute is the limit, and not where the drive is") {
    const auto speed = [](const char* name) {
        const Machine machine = named_machine(name).value();
        const Demand demand = kModels[4].plan(machine).demand;
        return estimate_speed(demand, machine.drive_rate, Habits::of(Habits::Like::Usual, demand.active));
    };
    CHECK(speed("nvidia-96-64").draft_gain > 1.1);  // enough for the hint
    CHECK(speed("nvidia-96-64").drafted == 1);
    CHECK(speed("nvidia-8-16").draft_gain < 1.05);
}

TEST_CASE("a Strix Halo with the default GTT uses the rest of its RAM as a tier, within the watchdog's bound") {
    const Plan plan = kModels[2].plan(built_in_machines().at("strix-halo-128"));
    CHECK(plan.pools[1].slot_bytes() > 45 * GiB);
    CHECK(plan.tier_bytes > 45 * GiB);
    CHECK(uint64_t(plan.trial.micro_batch) * plan.trial.context <= 1 << 25);
}

TEST_CASE("a tier is only as large as pays") {
    for (const auto& entry : built_in_machines()) {
        const Machine& machine = entry.second;
        for (const Model& model : kModels) {
            INFO(entry.first, " with ", model.expert_bytes / GB, " GB");
            const Plan plan = model.plan(machine);
            const auto seconds_with = [&](uint64_t tier_bytes) {
                Wishes wishes = Model::open_wishes();
                wishes.most_tier_bytes = tier_bytes;
                return share_memory(machine, wishes, plan.trial, plan.footprint, plan.batch).seconds;
            };
            const uint64_t tier = plan.tier_bytes + plan.idle_tier_bytes;
            CHECK(plan.seconds <= 1.05 * seconds_with(machine.usable_bytes));
            if (tier > 0) CHECK(plan.seconds < seconds_with(0));
            if (tier > 0) CHECK(tier <= plan.pools[1].expert_bytes);
        }
    }
    const Model nearly_fits = {36, 128, 61 * GB, 2 * GB, 36 << 10};
    const Plan halo = nearly_fits.plan(built_in_machines().at("strix-halo-128"));
    CHECK((!halo.resident && halo.tier_bytes + halo.idle_tier_bytes < 10 * GiB));
}

TEST_CASE("a card without room for slots keeps the dense layers, and the experts run from RAM") {
    Machine machine = built_in_machines().at("nvidia-8-32");
    machine.gpus[0].free_bytes = 4400 * MiB;
    const Plan plan = kModels[1].plan(machine, 32768, 512);
    CHECK(plan.fit == Plan::Fit::Yes);
    CHECK(!plan.trial.gpu_layers);
    CHECK(plan.pools[kHostPool].slot_bytes() > 20 * GiB);
}

TEST_CASE("the experts go to the card if its bus is fast, and to the CPU if it is slow") {
    Machine machine = named_machine("nvidia-12-64").value();
    machine.gpus[0].has_twin = false;
    const auto on_card = [&](double bus_rate, double memory_rate) {
        machine.gpus[0].rates.bus_rate = bus_rate;
        machine.rates.memory_rate = memory_rate;
        const Plan plan = kModels[2].plan(machine, 65536);
        CHECK((plan.trial.experts_on_cpu || plan.batch >= 28000));
        return !plan.trial.experts_on_cpu;
    };
    CHECK(on_card(25e9, 50e9));
    CHECK(!on_card(0.8e9, 100e9));
}

TEST_CASE("with the CPU's help, a narrow bus costs a decoded token little") {
    const auto token_s = [](const char* name, bool has_twin) {
        Machine machine = named_machine(name).value();
        machine.gpus[0].has_twin = has_twin;
        Wishes wishes = Model::open_wishes();
        wishes.may_move_experts = false;
        const Plan plan =
            make_plan(machine, wishes, [&](const Trial& trial) { return kModels[1].measure(machine, trial); });
        const Demand demand = demand_of(machine, plan);
        return estimate_speed(demand, machine.drive_rate, Habits::of(Habits::Like::Usual, demand.active)).token_s;
    };
    const char *wide = "nvidia-12-256-pcie4x16", *narrow = "nvidia-12-256-pcie3x8";
    CHECK(named_machine(wide)->gpus[0].rates.bus_rate == 4 * named_machine(narrow)->gpus[0].rates.bus_rate);
    CHECK(token_s(wide, true) < 0.8 * token_s(wide, false));
    CHECK(token_s(narrow, true) < 1.4 * token_s(wide, true));
    CHECK(token_s(narrow, false) > 2 * token_s(wide, false));
}

TEST_CASE("a card keeps its margin, and its layers from one start to the next") {
    const Model& model = kModels[0];
    Machine machine = named_machine("nvidia-8-64").value();
    machine.gpus[0].rates.bus_rate = 1e9;
    const auto plan_after = [&](std::optional<Arrangement> earlier) {
        Wishes wishes = Model::open_wishes();
        wishes.context = 8192;
        wishes.earlier = earlier;
        return make_plan(machine, wishes, [&](const Trial& trial) { return model.measure(machine, trial); });
    };
    const Plan first = plan_after({});
    machine.gpus[0].free_bytes += 600 * MiB;
    CHECK(plan_after({}).arrangement().expert_pools != first.arrangement().expert_pools);
    CHECK(plan_after(first.arrangement()).arrangement().expert_pools == first.arrangement().expert_pools);

    machine.gpus[0].margin_bytes = 4 * GiB;
    const Plan smaller = plan_after(first.arrangement());
    CHECK((smaller.fit == Plan::Fit::Yes && smaller.pools[1].used + 4 * GiB <= machine.gpus[0].free_bytes));
}

TEST_CASE("a gaming PC may have any size, within reason") {
    const Machine machine = named_machine("amd-20-96").value();
    CHECK((machine.gpus[0].watchdog && machine.gpus[0].free_bytes > 19 * GiB && machine.usable_bytes > 80 * GiB));
    for (const char* other : {"intel-8-32", "nvidia-8", "nvidia-8-x", "nvidia--32"}) CHECK(!named_machine(other));
    for (const char* wrong : {"nvidia-0-32", "nvidia-8-32-pcie4x3", "amd-8-3", "amd-8-99999999999999999999"})
        CHECK_THROWS(named_machine(wrong));
}

TEST_CASE("a big model and a helper both fit their shares of every built-in machine") {
    const Model big = kModels[1], small = {24, 32, 1 * GB, GB / 4, 12 << 10};
    for (const auto& entry : built_in_machines()) {
        INFO(entry.first);
        const Machine& machine = entry.second;
        std::vector<std::string> devices = {"RAM", "card"};
        devices.resize(1 + machine.gpus.size());
        const auto tenant = [&](const Model& model) {
            const Measure measure = [&](const Trial& trial) { return model.measure(machine, trial); };
            return Tenant{needs_of(machine, devices, Model::open_wishes(), measure), true};
        };
        const PoolBytes budget = room_of(machine, devices);
        const auto shares = divide_memory(budget, {{"big", tenant(big)}, {"small", tenant(small)}}, 4);
        CHECK(shares.at("big").beside == std::vector<std::string>{"small"});
        for (const auto& pool : budget)
            CHECK(shares.at("big").bytes.at(pool.first) + shares.at("small").bytes.at(pool.first) <= pool.second);
        const Plan coder = big.plan(with_room(machine, devices, shares.at("big").bytes)),
                   helper = small.plan(with_room(machine, devices, shares.at("small").bytes));
        CHECK(coder.fit == Plan::Fit::Yes);
        CHECK(helper.fit == Plan::Fit::Yes);
        CHECK(helper.resident);
        CHECK(helper.footprint.sequence_context >= kAgentContext);
    }
}

TEST_CASE("who leaves room for whom") {
    using Names = std::vector<std::string>;
    const auto model = [](uint64_t least, uint64_t most, bool expected = true) {
        return Tenant{{{{"RAM", least}}, {{"RAM", most}}, {{"RAM", most}}, most}, expected};
    };
    const PoolBytes budget = {{"RAM", 100}};
    std::map<std::string, Tenant> all = {{"a", model(20, 300)}, {"b", model(20, 200)}, {"helper", model(5, 10)}};
    const auto bytes = [&](const char* name, size_t together = 4) {
        return divide_memory(budget, all, together).at(name).bytes.at("RAM");
    };
    CHECK(std::vector{bytes("a"), bytes("b"), bytes("helper")} == std::vector<uint64_t>{90, 90, 10});
    SUBCASE("peers divide it once they insist, as far as the limit lets them run") {
        for (auto& each : all) each.second.insists = true;
        CHECK(std::vector{bytes("a"), bytes("b"), bytes("helper")} == std::vector<uint64_t>{45, 45, 10});
        CHECK(bytes("a", 2) == 90);
    }
    SUBCASE("one that is not expected changes no other's share") {
        all["visitor"] = model(88, 500, false);
        all["guest"] = model(1, 30, false);
        CHECK(std::vector{bytes("a"), bytes("helper"), bytes("guest")} == std::vector<uint64_t>{90, 10, 30});
    }
    SUBCASE("given slots are left room for, if they fit") {
        all["b"] = model(60, 60);
        all["b"].needs.weight_bytes = 300;
        all["b"].needs.sized = true;
        CHECK(std::vector{bytes("a"), bytes("b")} == std::vector<uint64_t>{30, 60});
        all["a"] = model(50, 300);
        CHECK(divide_memory(budget, all, 4).at("a").crowded_out == Names{"b"});
        CHECK(bytes("a") == 90);
    }
}

TEST_CASE("layers go where there is memory, then where the drive is fast, in turns") {
    using Counts = std::vector<int>;
    CHECK(count_layers({{60, 0, 1}, {20, 0, 1}}, 40, 1) == Counts{30, 10});
    CHECK(count_layers({{10, 0, 2}, {10, 0, 1}}, 50, 1) == Counts{30, 20});
    CHECK(count_layers({{99, 0.25, 3}, {99, 0.25, 1}}, 40, 1) == Counts{30, 10});
    CHECK(count_layers({1, 0, 2}, 10) == Counts{3, 0, 7});
    CHECK(deal_layers({4, 2}, 6, [](int, int) { return true; }) == Counts{0, 0, 1, 0, 0, 1});
    CHECK(deal_layers({3, 3}, 3, [](int machine, int layer) { return machine || layer >= 3; }) ==
          Counts{1, 1, 1, 0, 0, 0});
    CHECK(deal_layers({3}, 1, [](int, int layer) { return layer != 1; }) == Counts{0, -1, 0});
}

TEST_CASE("under a commit limit RAM gives way first, down to a quarter, and then the GPUs' own memory") {
    const auto within = [](uint64_t commit_gib, Gpu gpu) {
        Machine machine{24 * GiB, 4 * GiB};
        machine.gpus = {gpu};
        const bool shrank = machine.shrink_to(commit_gib * GiB);
        const Gpu& left = machine.gpus[0];
        return std::vector<uint64_t>{shrank, machine.usable_bytes / GiB, (left.free_bytes + MiB) / GiB,
                                     (left.carve_out_bytes + MiB) / GiB};
    };
    const Gpu card{"card", 16 * GiB}, unified{"unified", 108 * GiB, true, 96 * GiB};
    CHECK(within(44, card) == std::vector<uint64_t>{false, 24, 16, 0});
    CHECK(within(34, card) == std::vector<uint64_t>{true, 14, 16, 0});
    CHECK(within(20, card) == std::vector<uint64_t>{true, 4, 12, 0});
    CHECK(within(0, card) == std::vector<uint64_t>{true, 0, 0, 0});
    CHECK(within(124, unified) == std::vector<uint64_t>{false, 24, 108, 96});
    CHECK(within(64, unified) == std::vector<uint64_t>{true, 15, 108, 45});
}
