// The CPU beside a card: how the work is split, what earns a slot, and the threads that do it.
#include <numeric>

#include "platform/platform.h"
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

constexpr int64_t kPartBytes = 5024;
// For so small a part: a PCIe 4 x16 bus takes 40 µs for a real one.
constexpr double kBusRate = kPartBytes / 40e3;

// All the experts are in RAM, and a quarter in slots.
struct Pc : Simulated {
    explicit Pc(const std::string& share, double cpu_over_bus,
                std::vector<std::string> variables = {"RAM=16M", "PREFETCH=0"})
        : Simulated(ToyModel(4, 128, 8, kPartBytes)), cpu_rate(cpu_over_bus * kBusRate) {
        machine.workers_block = true;
        variables.insert(variables.end(), {"SLOTS=25%", "WARM=0", "CPU_SHARE=" + share});
        rig.emplace(machine, model, index, settings_of(variables), Slots::DuplexGpu);
        rig->cpu_helps = share != "0";
        rig->wire->gb_per_s = kBusRate;
        rig->compute = [this] { machine.pass(10 * kMicrosecond); };
        // Its threads share the memory's bandwidth.
        rig->compute_on_cpu = [this](uint64_t bytes) {
            machine.sleep_until(cpu_free_at = std::max(cpu_free_at, machine.now_ns()) + uint64_t(bytes / cpu_rate));
        };
    }

    Pc& filled() {
        rig->streamer->ready();
        machine.pass(60 * kSecond);
        return *this;
    }
    double token_ns() { return time_a_token(*rig, 1); }

    double cpu_rate;
    uint64_t cpu_free_at = 0;
    std::optional<Rig> rig;
};

}  // namespace

TEST_CASE("the CPU and the bus together beat either alone") {
    const double bus = Pc("0", 2).filled().token_ns(), cpu = Pc("1", 2).filled().token_ns();
    Pc both("auto", 2);
    const double time = both.filled().token_ns();
    CHECK(time < 0.55 * bus);
    CHECK(time < 0.95 * cpu);
    CHECK(both.rig->stats().cpu_computed > 0);
    CHECK(both.rig->stats().downloaded_bytes == 0);
}

TEST_CASE("the split follows a CPU that other work takes, and comes back") {
    const double bus = Pc("0", 2).filled().token_ns();
    Pc pc("auto", 2);
    const double before = pc.filled().token_ns();
    pc.cpu_rate /= 100;
    CHECK(pc.token_ns() < 1.02 * bus);
    pc.cpu_rate *= 100;
    for (int i = 0; i < 20; ++i) pc.token_ns();
    CHECK(pc.token_ns() < 1.1 * before);
}

TEST_CASE("a fixed share is the share of the misses") {
    Pc pc("0.25", 2);
    pc.filled().token_ns();
    CHECK(double(pc.rig->stats().cpu_computed) / pc.rig->stats().misses == doctest::Approx(0.25).epsilon(0.02));
}

TEST_CASE("an expert that comes back earns a slot, and one that passes by does not push out a hot one") {
    Pc pc("1", 2);
    Rig& rig = *pc.filled().rig;
    const auto route = [](int first) {
        std::vector<int32_t> ids(8);
        std::iota(ids.begin(), ids.end(), first);
        return ids;
    };
    // These fill the slots, but for the few that are kept free.
    const auto hot = [&] {
        for (int first : {0, 8, 16, 23}) REQUIRE(rig.run(route(first)) == "");
    };
    for (int i = 0; i < 40; ++i) hot();
    const uint64_t computed = rig.stats().cpu_computed, promoted = rig.stats().promoted;
    hot();
    CHECK(rig.stats().cpu_computed == computed);

    REQUIRE(rig.run(route(100)) == "");
    CHECK(rig.stats().cpu_computed == computed + 4 * 8);
    CHECK(rig.stats().promoted == promoted);
    for (int i = 0; i < 40; ++i) REQUIRE(rig.run(route(100)) == "");
    const uint64_t later = rig.stats().cpu_computed;
    REQUIRE(rig.run(route(100)) == "");
    CHECK(rig.stats().cpu_computed == later);
}

TEST_CASE("a guess at the drive's experts takes no slot and no bus") {
    Simulated world(ToyModel(4, 128, 8, kPartBytes));
    for (const bool cpu_helps : {true, false}) {
        CAPTURE(cpu_helps);
        world.machine.workers_block = true;
        Rig rig = world.start({"SLOTS=25%", "RAM=2M", "WARM=0", "CPU_SHARE=1", "PREFETCH=1"}, Slots::DuplexGpu);
        rig.cpu_helps = cpu_helps;
        rig.describe_routers();
        rig.compute = [&] { world.machine.pass(kMillisecond); };
        std::minstd_rand random;
        REQUIRE(rig.run_random(random, 1, 0) > 0);
        const uint64_t guessed = rig.stats().prefetch_hits, computed = rig.stats().cpu_computed;
        REQUIRE(rig.run_random(random, 1, 0) > 0);
        CHECK(rig.stats().prefetch_hits > guessed + 16);
        // Without the CPU, a guess from just one layer before has to be uploaded.
        CHECK((rig.stats().cpu_computed - computed > 24) == cpu_helps);
    }
}

TEST_CASE("beside a busy program the batch's thread keeps its core, or counts the time without it") {
    struct Slow {
        VirtualMachine machine;
        uint64_t last_tile_ns;
    };
    const auto tile = [](void* context, int32_t position, int32_t, const void*, int32_t, int32_t) {
        Slow& slow = *static_cast<Slow*>(context);
        slow.machine.pass(position ? slow.last_tile_ns : 10 * kMicrosecond);
    };
    const uint8_t weights[1] = {};
    for (const uint64_t last_tile_ns : {50 * kMicrosecond, kMillisecond}) {
        Slow slow{VirtualMachine(), last_tile_ns};
        slow.machine.workers_block = true;
        Crew crew(slow.machine, 2, 2);
        slow.machine.pass(kMillisecond);
        slow.machine.busy_slice_ns = 3 * kMillisecond;
        const uint64_t start = slow.machine.now_ns();
        crew.begin({tile, &slow}, 1);
        for (const int position : {0, 1}) crew.add({position, 0, weights, 1, 1});
        const uint64_t counted = crew.finish().ns, taken = slow.machine.now_ns() - start;
        CHECK(counted == taken);
        CHECK((taken > slow.machine.busy_slice_ns) == (last_tile_ns == kMillisecond));
    }
}

TEST_CASE("real threads take every row once, while more are being added") {
    constexpr int kRows = 1000, kRowBytes = 300, kPieces = 6;
    const std::vector<uint8_t> weights(kRows * kRowBytes);
    struct Seen {
        const uint8_t* start;
        int times[kPieces][kRows] = {};
    } seen{weights.data()};
    const auto tile = [](void* context, int32_t position, int32_t, const void* at, int32_t first, int32_t rows) {
        Seen& own = *static_cast<Seen*>(context);
        for (int row = first; row < first + rows; ++row)
            own.times[position][row] += at == own.start + first * kRowBytes;
    };
    Crew crew(system_environment(), kPieces, 4);
    for (int round = 1; round <= rounds(200); ++round) {
        crew.begin({tile, &seen}, weights.size());
        for (int position = 0; position < kPieces; ++position) {
            crew.add({position, 0, weights.data(), kRows, kRowBytes});
            if ((round + position) % 3 == 0) crew.help();
        }
        REQUIRE(crew.finish().bytes == kPieces * weights.size());
        for (const auto& times : seen.times) REQUIRE(std::count(times, times + kRows, round) == kRows);
    }
}
