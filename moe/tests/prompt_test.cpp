// What a prompt reads, and when.
#include <numeric>

#include "engine/stream/banded.h"
#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

constexpr int kLayers = 24, kExperts = 32, kTokens = 64;

struct Deep : Simulated {
    Deep() : Simulated(ToyModel(kLayers, kExperts, 2, 1120)) {}

    std::string ram(int experts) const {
        return format("RAM=%" PRIu64 "b", experts * index.total_bytes() / index.total_experts());
    }
    // In experts.
    double reads() const { return machine.offsets.size() / 3.0; }
};

// Every micro-batch uses the same `used` experts of a layer, which are not its first.
Rig::Routes using_only(int used, int shift = 0) {
    return [=](int layer, int) {
        std::vector<int32_t> ids(2 * kTokens);
        for (size_t i = 0; i < ids.size(); ++i) ids[i] = (shift + 7 * layer + i % used) % kExperts;
        return ids;
    };
}

ToyModel with_odd_layer(int layer) {
    ToyModel model(kLayers, kExperts, 2, 1120);
    model.tensors[3 * layer].bytes /= 2;
    model.tensors[3 * layer].shape[0] /= 2;
    return model;
}

}  // namespace

TEST_CASE("a pass reads what its routes name, once, and takes long stages only if they name nearly all") {
    for (const Slots slots : {Slots::Host, Slots::Gpu}) {
        for (const int used : {4, 16, 24, kExperts}) {
            CAPTURE(used);
            Deep deep;
            Rig rig = deep.start({"SLOTS=50%", "CHUNK_KB=0", "WARM=0"}, slots);
            rig.compute = [&] { deep.machine.pass(kMillisecond); };  // so the drive has time to waste
            const int stages = rig.run_pass(8, using_only(used));
            CHECK(deep.reads() >= kLayers * used);
            CHECK(deep.reads() <= 1.1 * kLayers * used);
            CHECK(stages == (used < kExperts ? kLayers + 1 : kLayers / 2 + 1));
            CHECK(rig.stats().one_pass_tokens == 8 * kTokens);
            CHECK(rig.stats().wait_ns < 20 * kMillisecond);
        }
    }
}

TEST_CASE_FIXTURE(Deep, "slots too few for a layer take a pass through the RAM tier") {
    Rig rig = start({"SLOTS=40", "CHUNK_KB=0", "WARM=0", ram(5 * kExperts)}, Slots::Gpu);
    REQUIRE(rig.run_pass(4, using_only(24)) > 0);
    const double needed = double(rig.stats().needed_bytes) * index.total_experts() / index.total_bytes();
    CHECK((needed <= kLayers * 24 && needed + rig.stats().ram_filled >= kLayers * 24));
    CHECK(reads() - rig.stats().ram_filled <= 1.05 * kLayers * 24);

    std::vector<Stop> stops{{0, true}, {1, true}};
    Shape shape = rig.streamer->live_shape();
    CHECK(Stages(shape, stops, 4, Stages::Cuts::ByRoutes).possible());
    shape.places.clear();
    CHECK(!Stages(shape, stops, 4, Stages::Cuts::ByRoutes).possible());
}

TEST_CASE_FIXTURE(Deep, "after a pass the RAM tier holds what every layer used last, not its first layers") {
    Rig rig = start({"SLOTS=96", "PREFETCH=0", "WARM=0", ram(kLayers * 12)}, Slots::Gpu);
    REQUIRE(rig.run_pass(4, [](int layer, int i) { return using_only(8, 8 * i)(layer, 0); }) > 0);
    const uint64_t before = rig.stats().needed_bytes;
    rig.streamer->begin_batch({4, nullptr, true, false, {}});
    for (int layer = 0; layer < kLayers; ++layer) {
        std::vector<int32_t> ids = using_only(8, 24)(layer, 0);
        ids.resize(8);
        rig.run_layer(layer, ids);
    }
    CHECK(rig.streamer->end_batch() == "");
    CHECK(rig.stats().needed_bytes - before < 0.05 * index.total_bytes() * 8 / kExperts);
}

TEST_CASE("a single micro-batch reads ahead with little waste, and all of a layer if it uses all") {
    for (const int used : {18, kExperts}) {
        Deep deep;
        Rig rig = deep.start({"SLOTS=50%", "CHUNK_KB=0", "WARM=0"});
        rig.compute = [&] { deep.machine.pass(2 * kMillisecond); };  // a layer takes longer than its reads
        rig.streamer->begin_batch({kTokens, nullptr, false, false, {}});
        for (int layer = 0; layer < kLayers; ++layer) rig.run_layer(layer, using_only(used)(layer, 0));
        CHECK(rig.streamer->end_batch() == "");
        CHECK(deep.reads() <= 1.12 * kLayers * used);
        if (used == kExperts) CHECK(rig.stats().wait_ns < 0.15 * rig.stats().drive_ns);
    }
}

TEST_CASE("layers that share their state must fit in the slots together") {
    const Shape shape{8, 2, std::vector<int>(16), {64}};
    std::vector<Stop> stops;
    for (int layer = 0; layer < 16; ++layer) stops.push_back({layer, layer < 1 || layer > 7});
    CHECK(Stages(shape, stops, 8, Stages::Cuts::Blind).cramped_layers() == 0);
    stops[8].can_cut = false;
    CHECK(Stages(shape, stops, 8, Stages::Cuts::Blind).cramped_layers() == 9);
    CHECK(!Stages(shape, stops, 8, Stages::Cuts::Blind).possible());
}

TEST_CASE("a layer of a size of its own gets room for all its experts, or else is the only one to be read again") {
    VirtualMachine machine;
    const ToyModel model = with_odd_layer(4);
    const Index index = model.install(machine);
    for (const int slots : {3 * kExperts - 1, 3 * kExperts, 8 * kExperts}) {
        CAPTURE(slots);
        const bool ample = slots >= 3 * kExperts;
        machine.offsets.clear();
        Rig rig(machine, model, index, settings_of({format("SLOTS=%d", slots), "CHUNK_KB=0"}));
        CHECK(rig.layout.slots() == slots);
        CHECK((rig.layout.bank(4).slots == kExperts) == ample);
        REQUIRE(rig.run_pass(4, using_only(kExperts)) > 0);
        CHECK(machine.offsets.size() / 3 <= size_t(kLayers + (ample ? 0 : 4)) * kExperts);
    }
}

TEST_CASE("an odd layer for which the slots have no room waits in the RAM tier") {
    VirtualMachine machine;
    const ToyModel model = with_odd_layer(4);
    const Index index = model.install(machine);
    const std::string ram = format("RAM=%dK", int(index.total_bytes() / 2 / KiB));
    Rig rig(machine, model, index, settings_of({format("SLOTS=%d", 2 * kExperts + 8), "CHUNK_KB=0", "WARM=0", ram}),
            Slots::Gpu);
    REQUIRE(rig.layout.bank(4).slots < kExperts);
    CHECK(has_room_for(rig.streamer->live_shape(), 4, 5));
    REQUIRE(rig.run_pass(4, using_only(kExperts)) > 0);
    CHECK(machine.offsets.size() / 3 - rig.stats().ram_filled <= size_t(kLayers) * kExperts);
}

TEST_CASE("room for two layers is enough for a pass, however small a binding is") {
    std::minstd_rand random(3);
    for (int round = 0; round < rounds(200); ++round) {
        CAPTURE(round);
        const int count = 3 + random() % 90, experts = 32 << random() % 5, odd_percent = random() % 100;
        const uint64_t sizes[] = {MiB + random() % (30 * MiB), MiB + random() % (30 * MiB)};
        std::vector<LayerSlots> layers;
        std::vector<Stop> stops;
        for (int layer = 0; layer < count; ++layer) {
            const int kind = int(random() % 100) < odd_percent;
            layers.push_back(
                {{0, false}, experts, kind, sizes[kind], int(1 + 2 * GiB / sizes[kind] / (1 + round % 9))});
            stops.push_back({layer, true});
        }
        const double budget = (2 + random() % 300 / 100.) * experts * std::max(sizes[0], sizes[1]);
        const Layout layout = lay_out(layers, {Budget::Unit::Bytes, budget});
        CHECK(layout.bytes() <= budget);
        CHECK(Stages(layout.shape(8), stops, 16, Stages::Cuts::ByRoutes).cramped_layers() == 0);
    }
}

TEST_CASE("a machine reads its next layers while a stage runs elsewhere") {
    Simulated simulated(ToyModel(12, 8, 2));
    Rig rig = simulated.start({"SLOTS=50%", "CHUNK_KB=0"});
    std::vector<int> all(24), own(12);
    std::iota(all.begin(), all.end(), 0);
    std::iota(own.begin(), own.end(), 12);
    const Stage stage = reach_ahead(rig.streamer->live_shape(), own_part({0, 1, 2, 2}, all, own));
    CHECK(stage == Stage{0, 0, 4, 4});
    rig.streamer->begin_batch({1, nullptr, false, false, {}, nullptr, Streamer::Staging{stage, 1}});
    CHECK(rig.streamer->end_batch() == "");
    simulated.machine.pass(kSecond);
    CHECK(simulated.machine.offsets.size() == 3 * 8 * 4);
}

TEST_CASE("a matrix comes back from its bands, and a causal mask's do not grow with the context") {
    std::minstd_rand random(3);
    for (int round = 0; round < rounds(200); ++round) {
        const size_t rows = 1 + random() % 9,
                     width = random() % 4 ? Banded::kBlock * (1 + random() % 40) : 1 + random() % 999;
        std::vector<uint8_t> matrix(rows * width), back(matrix.size());
        for (size_t i = 0; i < matrix.size(); ++i) matrix[i] = i < width ? uint8_t(random()) : matrix[i % width];
        for (int changes = random() % 14; changes > 0; --changes) ++matrix[random() % matrix.size()];
        const Banded shape(matrix.data(), width, rows);
        std::vector<uint8_t> packed(shape.packed_bytes());
        shape.pack(matrix.data(), packed.data());
        shape.unpack(packed.data(), back.data());
        REQUIRE(back == matrix);
        REQUIRE(packed.size() <= matrix.size());
    }
    for (const size_t context : {1024, 16384}) {
        std::vector<uint8_t> mask(256 * context);
        for (size_t i = 0; i < mask.size(); ++i) mask[i] = i % context > context - 256 + i / context;
        CHECK(Banded(mask.data(), context, 256).packed_bytes() == context + 256 * 256);
    }
}
