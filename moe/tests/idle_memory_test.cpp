// Memory that holds experts until its owner claims it.
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

struct Lent : Simulated {
    Lent() : Simulated(ToyModel(8, 32, 2, 1120)) {}

    static int held(Rig& rig) {
        std::minstd_rand random;
        for (int batch = 0; batch < 40; ++batch) REQUIRE(rig.run_random(random, 4, 1) > 0);
        return rig.streamer->report().held_experts;
    }
};

}  // namespace

TEST_CASE_FIXTURE(Lent, "slots grow into what an owner leaves idle, and are gone when its claim returns") {
    for (const Slots slots : {Slots::Host, Slots::Gpu}) {
        Rig rig(machine, model, index, settings_of({"SLOTS=25%", "PREFETCH=0", "WARM=0"}), slots, {}, 0.25);
        IdleMemory::Account owner(rig.streamer->idle_memory(), slots == Slots::Host ? IdleMemory::kRam : 0);
        const uint64_t all = rig.layout.bytes() - rig.layout.sure_bytes();
        for (const double share : {0.0, 1.0, 0.5, 2.0, 0.0}) {
            CAPTURE(share);
            owner.leave_idle(uint64_t(share * all));
            const Report report = rig.streamer->report();
            CHECK(report.slots == 64 + int(64 * std::min(1.0, share)));
            CHECK(report.idle_bytes == uint64_t(std::min(1.0, share) * all));
            if (!rig.gpus.empty()) CHECK(rig.gpus[0]->slots() + rig.gpus[1]->slots() == report.slots);
            const int experts = held(rig);
            CHECK((experts <= report.slots && experts > 0.9 * report.slots));
        }
    }
}

TEST_CASE_FIXTURE(Lent, "a GPU that cannot back more slots costs one line, and no batch") {
    Rig rig(machine, model, index, settings_of({"SLOTS=25%", "WARM=0"}), Slots::Gpu, {}, 0.25);
    IdleMemory::Account owner(rig.streamer->idle_memory(), 0);
    for (const auto& gpu : rig.gpus) gpu->most_slots = 0;
    for (const uint64_t bytes : {GiB, 2 * GiB}) owner.leave_idle(bytes);
    CHECK(rig.count_lines("cannot resize the slots") == 1);
    CHECK(held(rig) <= 64);
}

TEST_CASE_FIXTURE(Lent, "the tier gives up what is claimed at once, and has it again after a calm") {
    Settings settings = settings_of({"SLOTS=32", "PREFETCH=0", "WARM=0", "ELASTIC=1"});
    settings.ram_bytes = index.total_bytes() / 2;
    settings.idle = {*settings.ram_bytes / 2, *settings.ram_bytes / 2};
    Rig rig(machine, model, index, settings, Slots::Gpu);
    IdleMemory::Account owner(rig.streamer->idle_memory(), IdleMemory::kRam);
    const int places = rig.streamer->report().ram_slots, before = held(rig);
    REQUIRE(places > 120);

    owner.claim(settings.idle.most_in_tier);
    CHECK(rig.streamer->report().idle_bytes == 0);
    CHECK(rig.streamer->report().ram_slots <= places / 2);
    CHECK(held(rig) <= 32 + places / 2);
    CHECK(rig.stats().lent_bytes == 0);  // that is the machine's

    owner.claim(0);
    machine.pass(10 * kSecond);
    CHECK(rig.streamer->report().ram_slots == places);
    CHECK(held(rig) > 0.95 * before);
}
