#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

// Banks large enough to keep slots free.
struct Wide : Simulated {
    Wide() : Simulated(ToyModel(4, 64, 2)) {}

    Rig start_with_ram(double experts) {
        const uint64_t bytes = uint64_t(experts * index.total_bytes() / index.total_experts());
        return start({"SLOTS=64", "PREFETCH=0", format("RAM=%" PRIu64 "b", bytes)}, Slots::Gpu);
    }
};

}  // namespace

TEST_CASE_FIXTURE(Wide, "ample RAM fills while idle, reads each expert once and writes nothing back") {
    Rig rig = start_with_ram(256);
    rig.run({0, 1});
    machine.pass(kSecond);
    CHECK(rig.stats().ram_resident == 256);
    const uint64_t read = rig.stats().bytes_read, misses = rig.stats().misses;
    time_a_token(rig, 1);
    CHECK(rig.stats().evictions > 100);
    CHECK(rig.stats().ram_hits == rig.stats().misses - misses);
    CHECK(rig.stats().bytes_read == read);
    CHECK(rig.stats().downloaded_bytes == 0);
}

TEST_CASE_FIXTURE(Wide, "RAM that holds only the rest needs no drive either, in decode or in a prompt") {
    Rig rig = start_with_ram(192 + 12);
    std::minstd_rand random(7);
    time_a_token(rig, 1);
    machine.pass(20 * kSecond);
    const uint64_t read = rig.stats().bytes_read;
    for (int batch = 0; batch < 60; ++batch) CHECK(rig.run_random(random, batch % 20 ? 1 : 12, 1) > 0);
    CHECK(rig.stats().downloaded_bytes > 0);
    CHECK(rig.stats().bytes_read == read);
}

TEST_CASE_FIXTURE(Simulated, "scarce RAM and the slots together hold each expert once") {
    Rig rig = start({"SLOTS=16", "RAM=180K", "POLICY=g-lru"}, Slots::Gpu);
    REQUIRE(rig.streamer->report().ram_slots == 10);
    const auto round = [&] {
        for (int expert = 0; expert < 6; expert += 2) rig.run({expert, expert + 1});
    };
    for (int i = 0; i < 8; ++i) round();
    const uint64_t needed = rig.stats().needed_bytes, ram_hits = rig.stats().ram_hits;
    round();
    CHECK(rig.stats().ram_hits - ram_hits == 24);
    CHECK(rig.stats().needed_bytes == needed);
}

TEST_CASE("a tier that cannot hold the rest is filled once, and not again for each expert that it drops") {
    Simulated simulated(ToyModel(8, 32, 2, 1120));
    const uint64_t half = simulated.index.total_bytes() / 2;
    Rig rig = simulated.start({"SLOTS=32", "PREFETCH=0", format("RAM=%" PRIu64 "b", half)}, Slots::Gpu);
    rig.compute = [&] { simulated.machine.pass(kMillisecond); };
    simulated.time_a_token(rig, 1);
    const uint64_t filled = rig.stats().ram_filled, needed = rig.stats().needed_bytes;
    simulated.time_a_token(rig, 1);
    CHECK((filled > 0 && rig.stats().needed_bytes > needed));
    CHECK(rig.stats().ram_filled == filled);
}

TEST_CASE("on a duplex bus, scarce RAM writes more back and the drive reads less") {
    const auto traffic = [](Slots slots) {
        Simulated simulated(ToyModel(8, 64, 2));
        const uint64_t ram = simulated.index.total_bytes() * 3 / 4;
        Rig rig = simulated.start({"SLOTS=64", "PREFETCH=0", format("RAM=%" PRIu64 "b", ram)}, slots);
        std::minstd_rand random(3);
        for (int token = 0; token < 600; ++token) REQUIRE(rig.run_random(random, token % 100 ? 1 : 12, 1) > 0);
        return std::pair<uint64_t, uint64_t>(rig.stats().needed_bytes, rig.stats().downloaded_bytes);
    };
    const auto [read, written] = traffic(Slots::Gpu);
    const auto [duplex_read, duplex_written] = traffic(Slots::DuplexGpu);
    CHECK(duplex_read < 0.9 * read);
    CHECK(duplex_written > written);
}

TEST_CASE("a turn passes through the slots: what the answers use stays, and little is written back") {
    Simulated simulated(ToyModel(16, 64, 2, 1120));
    const uint64_t all = simulated.index.total_bytes(), each = all / simulated.index.total_experts();
    Rig rig =
        simulated.start({"SLOTS=320", "PREFETCH=0", "WARM=0", format("RAM=%" PRIu64 "b", all / 2)}, Slots::DuplexGpu);
    const auto answer = [&] {
        for (int token = 0; token < 100; ++token) REQUIRE(rig.run({token % 4, 4 + token % 4}) == "");
    };
    std::vector<int32_t> turn;
    for (int token = 0; token < 400; ++token)
        turn.insert(turn.end(), {token < 40 ? 8 + token : token % 4, 4 + token % 4});
    for (int round = 0; round < 2; ++round) answer(), rig.run(turn);

    answer();
    const uint64_t up = rig.stats().uploaded_bytes, down = rig.stats().downloaded_bytes;
    REQUIRE(rig.run(turn) == "");
    const uint64_t uploaded = rig.stats().uploaded_bytes - up, misses = rig.stats().misses;
    CHECK((uploaded > 400 * each && uploaded <= 16 * 40 * each));
    CHECK(rig.stats().downloaded_bytes - down < uploaded / 10);
    CHECK(rig.stats().passed_through > 400);
    answer();
    CHECK(rig.stats().misses == misses);
}

TEST_CASE("a turn's reads do not wait for a narrow bus") {
    Simulated simulated(ToyModel(16, 64, 2, 1120));
    const uint64_t all = simulated.index.total_bytes();
    Rig rig =
        simulated.start({"SLOTS=200", "PREFETCH=0", "WARM=0", format("RAM=%" PRIu64 "b", all / 2)}, Slots::DuplexGpu);
    rig.wire->gb_per_s = 3 * (simulated.machine.faults().gb_per_s = 0.01);
    std::minstd_rand random;
    for (int turn = 0; turn < 4; ++turn) {
        for (int token = 0; token < 20; ++token) REQUIRE(rig.run_random(random, 1, 1) > 0);
        const int waits = rig.wire->own_waits;
        const uint64_t read = rig.stats().bytes_read;
        REQUIRE(rig.run_pass(2, [seed = random()](int layer, int micro_batch) {
            std::minstd_rand own(seed + 2 * layer + micro_batch);
            std::vector<int32_t> ids;
            for (int token = 0; token < 16; ++token) ids.insert(ids.end(), {int(own() % 32), int(32 + own() % 32)});
            return ids;
        }) > 0);
        CHECK(rig.stats().bytes_read - read > all / 5);
        CHECK(rig.wire->own_waits - waits < 5);
    }
}
