// Lending slots that come out of the machine's memory.
#include <numeric>

#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

uint64_t missing_bytes(Rig& rig) {
    uint64_t bytes = rig.layout.bytes();
    const Shape live = rig.streamer->live_shape();
    for (size_t bank = 0; bank < live.capacity.size(); ++bank)
        bytes -= live.capacity[bank] * rig.layout.banks[bank].slot_bytes;
    return bytes;
}

}  // namespace

TEST_CASE("a GPU's bank frees its memory before it takes other, and what is lent is counted even if a bank fails") {
    Simulated simulated(ToyModel(8, 16, 2, 1120));
    Rig rig = simulated.start({"SLOTS=100%", "ELASTIC=1"}, Slots::Gpu);
    REQUIRE(rig.gpus.size() == 2);
    SUBCASE("none fails") {}
    SUBCASE("one gets no memory back") {
        rig.gpus[1]->most_slots = 1;
    }
    SUBCASE("the later one cannot be resized") {
        rig.gpus[0]->most_slots = 0;
    }
    std::minstd_rand random;
    REQUIRE(rig.run_random(random, 12, 0.4f) > 0);

    simulated.machine.available = 100 * MiB;
    simulated.machine.pass(kSecond);
    CHECK(missing_bytes(rig) > 0);
    CHECK(rig.stats().lent_bytes == missing_bytes(rig));
    for (const int tokens : {1, 12}) CHECK(rig.run_random(random, tokens, 0.4f) > 0);

    for (const auto& gpu : rig.gpus) gpu->most_slots = INT32_MAX;
    simulated.machine.available = GiB;
    simulated.machine.pass(30 * kSecond);
    CHECK((missing_bytes(rig) == 0 && rig.stats().lent_bytes == 0));
    for (const auto& gpu : rig.gpus) CHECK(gpu->most_at_once <= 64 + 1);
    CHECK(rig.run_random(random, 12, 0.4f) > 0);
}

TEST_CASE("the bindings that a GPU's bank keeps whole keep their experts") {
    Simulated simulated(ToyModel(8, 16, 2, 1120));
    Rig rig(simulated.machine, simulated.model, simulated.index, settings_of({"SLOTS=100%", "ELASTIC=1"}), Slots::Gpu,
            {}, 0, 16 * 1312);
    std::minstd_rand random;
    REQUIRE(rig.run_random(random, 200, 1) == 8 * 16);
    simulated.machine.available = 100 * MiB;
    simulated.machine.pass(kSecond);
    int resident = 0;
    for (const auto& count : rig.stats().resident) resident += count;
    CHECK((missing_bytes(rig) > 0 && resident >= 2 * 16));
    CHECK(rig.run_random(random, 12, 0.4f) > 0);
    for (const auto& gpu : rig.gpus) CHECK(gpu->most_at_once <= 64 + 1);
}

TEST_CASE("slots in RAM are lent when commit runs short though RAM does not, and are used again afterwards") {
    Simulated simulated(ToyModel(8, 16, 2, 20000));
    Rig rig = simulated.start({"SLOTS=100%", "ELASTIC=1"});
    std::minstd_rand random;
    REQUIRE(rig.run_random(random, 40, 0.4f) > 0);

    simulated.machine.commit = 100 * MiB;
    simulated.machine.pass(kSecond);
    CHECK(missing_bytes(rig) > rig.layout.bytes() / 2);
    for (const int tokens : {1, 40}) CHECK(rig.run_random(random, tokens, 0.4f) > 0);

    simulated.machine.commit = GiB;
    simulated.machine.pass(30 * kSecond);
    CHECK(missing_bytes(rig) == 0);
    std::vector<int32_t> all(16);
    std::iota(all.begin(), all.end(), 0);
    CHECK(rig.run(all) == "");
}
