// The whole streamer on a virtual machine, with everything drawn from a seed.
#include "engine/io/mirror_file.h"
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

using Totals = std::map<std::string, double>;

Settings draw_settings(VirtualMachine& machine, int least_slots) {
    const auto pick = [&](std::vector<std::string> choices) { return choices[machine.draw(choices.size())]; };
    return settings_of({format("SLOTS=%d", least_slots + machine.draw(32)), format("IO=%d", 1 + machine.draw(8)),
                        "CHUNK_KB=" + pick({"0", "1", "2"}),
                        "POLICY=" + pick({"default", "default", "default", "g-lru", "lru", "lfu", "slru", "g-lfu",
                                          "arc", "lru2", "w-tinylfu"}),
                        "PREFETCH=" + pick({"auto", "0", "1", "3"}), "OVERLAP=" + pick({"1", "1", "0"}),
                        "RAM=" + pick({least_slots > 4 ? "400K" : "0", "12K", "50K", "1M"}),
                        "WARM=" + pick({"0", "0", "0", "1"}), "ELASTIC=" + pick({"0", "1"}),
                        "CPU_SHARE=" + pick({"auto", "auto", "1", "0.5"})});
}

std::vector<Mirror> draw_mirrors(VirtualMachine& machine, const ToyModel& model, const Index& index) {
    if (machine.draw(2)) return {};
    const Index copied = model.install(machine, "/mirror");
    const double share = machine.draw(2) ? 1 : 0.4;
    machine.faults("/mirror").gb_per_s = machine.draw(2) ? 0.1 : 0.02;
    return {
        {"/mirror",
         {{copied.shards[0], expert_extents(index, 0, share)}, {copied.shards[1], expert_extents(index, 1, share)}}}};
}

void spoil_mirror(VirtualMachine& machine) {
    Faults& faults = machine.faults("/mirror");
    VirtualMachine::Inode& file = machine.inode("/mirror" + ToyModel::name(0));
    switch (machine.draw(3)) {
        case 0:
            faults.fail = 80;
            break;
        case 1:
            faults.stall = true;
            break;
        default:
            ++file.modified_ns;
            std::reverse(file.content.begin(), file.content.end());
    }
}

int run_a_pass(Rig& rig, std::minstd_rand& random) {
    const int used = 2 + random() % 7;
    const uint64_t shelved = random() % 2 ? 0 : random() % rig.layout.bytes();
    return rig.run_shelved_pass(shelved, 3, [seed = random(), used](int layer, int micro_batch) {
        std::minstd_rand own(seed + 8 * layer + micro_batch);
        std::vector<int32_t> ids;
        for (int token = 0; token < 5; ++token) {
            const int first = own() % used;
            ids.insert(ids.end(), {first, (first + 1) % used});
        }
        return ids;
    });
}

// Returns the hash of all that the drives did.
uint64_t run_schedule(const ToyModel& model, int seed, Totals& totals, int least_slots = 4) {
    VirtualMachine machine(seed, 256);
    const Index index = model.install(machine);
    const std::vector<Mirror> mirrors = draw_mirrors(machine, model, index);
    const Slots slots = seed % 2 == 0 ? Slots::Host : seed % 4 == 1 ? Slots::Gpu : Slots::DuplexGpu;
    const bool cpu_helps = machine.workers_block = slots != Slots::Host && seed % 3 != 0;
    Settings settings = draw_settings(machine, least_slots);
    const bool lends = machine.draw(2), tier_lends = lends && slots != Slots::Host && settings.elastic;
    if (lends) settings.idle = {machine.draw(40 * KiB), tier_lends ? *settings.ram_bytes / 2 : 0};
    const uint64_t binding_bytes = machine.draw(2) ? UINT64_MAX : (2 + machine.draw(24)) * KiB;
    Rig rig(machine, model, index, settings, slots, mirrors, lends ? 0.3 : 0, binding_bytes);
    totals["in several bindings"] += rig.layout.banks[0].slots > rig.layout.banks[0].binding_slots;
    IdleMemory::Account in_ram(rig.streamer->idle_memory(), IdleMemory::kRam), on_gpu(rig.streamer->idle_memory(), 0);
    rig.cpu_helps = cpu_helps;
    if (cpu_helps && machine.draw(2)) rig.wire->gb_per_s = 0.01 + machine.draw(100) / 1e3;
    rig.compute_on_cpu = [&, stops = machine.draw(3) == 0](uint64_t) {
        machine.pass(machine.draw(stops && machine.draw(50) == 0 ? kSecond : 40 * kMicrosecond));
    };
    rig.describe_routers();
    rig.compute = [&, longest = 1 + machine.draw(200 * kMicrosecond)] { machine.pass(machine.draw(longest)); };
    Faults& faults = machine.faults();
    for (int* chance : {&faults.delay, &faults.cut, &faults.interrupt}) *chance = machine.draw(20);
    if (machine.draw(5) == 0) faults.delay = 100, faults.longest_delay_ns = 200 * kMillisecond;  // in any order at all

    std::minstd_rand random(seed + 1);
    const int faulty = machine.draw(10), spoilt = machine.draw(24);
    for (int batch = 0; batch < 12; ++batch) {
        faults.stall = batch == faulty && machine.draw(3) == 0;
        faults.fail = batch == faulty ? 50 : 0;
        if (batch == spoilt && !mirrors.empty()) spoil_mirror(machine);
        if (rig.streamer->settings().elastic && !faults.stall && machine.draw(3) == 0) {
            // The mark below which it lends is 0.6 of the reserve, and it may act in the batch as well as before it.
            machine.available = machine.draw(2) ? GiB : 150 * MiB;
            machine.pass(machine.available == GiB ? 6 * kSecond : machine.draw(100 * kMillisecond));
            machine.finish_step_of("moe-lend");
        }
        if (lends && batch != faulty && machine.draw(2)) {
            const uint64_t idle = rig.streamer->report().idle_bytes, bytes = machine.draw(index.total_bytes() / 3);
            machine.draw(2)   ? on_gpu.leave_idle(bytes)
            : machine.draw(2) ? in_ram.leave_idle(bytes)
                              : in_ram.claim(bytes);
            totals["claimed"] += rig.streamer->report().idle_bytes < idle;
        }
        const int tokens = machine.draw(8) ? 1 + machine.draw(3) : 9 + machine.draw(16);
        Streamer::Batch kind;
        kind.cancelled = [&](uint64_t) { return faults.stall; };
        if (const int first = machine.draw(16); first < 3)
            kind.stage = {{first, first + 1, first + 2, int(machine.draw(5))}, tokens};
        if (batch != faulty && machine.draw(6) == 0) totals["shelved"] += run_a_pass(rig, random);
        const uint64_t before = rig.used();
        const int distinct = rig.run_random(random, tokens, 0.4f, kind);
        INFO(rig.error);
        totals["failed"] += distinct < 0;
        if (distinct >= 0) REQUIRE(rig.used() - before == distinct);
        if (batch != faulty) REQUIRE(distinct >= 0);  // so a mirror never fails one
        int resident = 0;
        for (const auto& count : rig.stats().resident) resident += count;
        REQUIRE(resident <= rig.layout.slots());
    }
    REQUIRE(rig.count_lines("dropping the mirror") <= 1);
    totals["loans"] += rig.loans;
    totals["overtaken"] += machine.overtaken;
    totals["lent"] += rig.count_lines("gave back");
    totals["taken back"] += rig.count_lines("took back");
    totals["dropped"] += rig.count_lines("dropping the mirror");
    for (const Figure& figure : rig.stats().figures()) totals[figure.name] += figure.value;
    faults.stall = machine.draw(4) == 0;  // as it closes
    return machine.history;
}

}  // namespace

TEST_CASE("every lease sees its own expert's bytes, whatever the drives do") {
    const ToyModel model(4, 8, 2, 1120);
    const int first = variable("MOE_SEED", 0), count = variable("MOE_SCHEDULES", getenv("MOE_SEED") ? 1 : rounds(400));
    Totals totals;
    for (int seed = first; seed < first + count; ++seed) {
        CAPTURE(seed);
        run_schedule(model, seed, totals);
    }
    for (const std::string seen :
         {"failed", "overtaken", "dropped", "lent", "taken back", "evictions", "prefetch_hits", "prefetch_wasted",
          "ram_hits", "ram_filled", "downloaded_bytes", "mirror_bytes", "refilled", "cpu_computed", "promoted",
          "claimed", "passed_through", "in several bindings"}) {
        CAPTURE(seen);
        CHECK((count < 400 || totals[seen] > 0));
    }
}

// Only a bank of 32 slots or more keeps some free, to lend to the parts that pass through.
TEST_CASE("so does the CPU beside a card with slots to lend") {
    const ToyModel model(4, 64, 2, 1120);
    Totals totals;
    for (int seed = 1; seed < rounds(300); seed += 2) {
        CAPTURE(seed);
        run_schedule(model, seed, totals, 128);
    }
    CHECK(totals["promoted"] > 0);
    CHECK(totals["loans"] > 20);
    CHECK(totals["shelved"] > 100);
}

TEST_CASE("a seed replays exactly") {
    const ToyModel model(4, 8, 2, 1120);
    for (int seed = 0; seed < 10; ++seed) {
        Totals once, again, other;
        const uint64_t history = run_schedule(model, seed, once);
        CHECK(run_schedule(model, seed, again) == history);
        CHECK(once == again);
        CHECK(run_schedule(model, seed + 1, other) != history);
    }
}
