// The whole streamer against the fake drive, with everything drawn from a seed.
#include <set>

#include "tests/toy_model.h"

using namespace moe;
using namespace moe::test;

namespace {

constexpr int kLayers = 4, kExperts = 8, kTopK = 2, kWidth = 8;

// Each input's values are its experts' scores, so predictions are right as often as inputs are alike.
void describe_routers(Streamer& streamer) {
    std::vector<float> identity(kExperts * kWidth);
    for (int i = 0; i < kExperts; ++i) identity[i * kWidth + i] = 1;
    for (int layer = 0; layer < kLayers; ++layer) {
        streamer.describe_router(layer, [identity] {
            Router router;
            router.weights = Matrix(identity, kWidth);
            return router;
        });
    }
}

Settings draw_settings(std::mt19937& random) {
    const auto pick = [&](std::vector<std::string> choices) { return choices[random() % choices.size()]; };
    return settings_of({format("SLOTS=%d", 4 + int(random() % 30)), format("IO=%d", 1 + int(random() % 8)),
                        "CHUNK_KB=" + pick({"0", "4", "8"}),
                        "POLICY=" + pick({"default", "default", "default", "g-lru", "lru", "lfu", "slru", "g-lfu",
                                          "arc", "lru2", "w-tinylfu"}),
                        "PREFETCH=" + pick({"auto", "0", "1", "3"}), "OVERLAP=" + pick({"1", "1", "0"}),
                        "RAM=" + pick({"0", "40K", "200K"})});
}

// Returns the distinct experts that it asked for, or -1 if the batch failed.
int run_batch(Rig& rig, std::mt19937& random) {
    const int tokens = random() % 8 ? 1 + random() % 3 : 9 + random() % 16;
    std::vector<float> input(tokens * kWidth);
    int distinct = 0, served = 0;
    rig.streamer->begin_batch({tokens, false, {}});
    for (int layer = 0; layer < kLayers; ++layer) {
        std::vector<int32_t> ids;
        for (float& value : input) value = 0.7f * value + random() % 100;
        for (int token = 0; token < tokens; ++token) {
            std::vector<int32_t> order = {0, 1, 2, 3, 4, 5, 6, 7};
            std::sort(order.begin(), order.end(),
                      [&](int a, int b) { return input[token * kWidth + a] > input[token * kWidth + b]; });
            ids.insert(ids.end(), order.begin(), order.begin() + kTopK);
        }
        served += rig.run_layer(layer, ids, rig.streamer->wants_input(layer) ? input : std::vector<float>());
        distinct += int(std::set(ids.begin(), ids.end()).size());
    }
    if (!rig.streamer->end_batch().empty()) return -1;
    REQUIRE(served == tokens * kTopK * kLayers);
    return distinct;
}

}  // namespace

TEST_CASE("every lease sees its own expert's bytes, whatever the drive does") {
    const ToyModel model(kLayers, kExperts, kTopK);
    uint64_t failed_batches = 0, evictions = 0, prefetch_hits = 0, ram_hits = 0;
    for (int seed = 0; seed < rounds(60); ++seed) {
        CAPTURE(seed);
        std::mt19937 random(seed);
        Faults faults;
        faults.delay = random() % 20;
        faults.cut = random() % 20;
        faults.interrupt = random() % 20;
        Rig rig(model, draw_settings(random), seed % 2, fake_drive(faults, seed));
        describe_routers(*rig.streamer);

        const auto used = [&] { return rig.stats().hits + rig.stats().prefetch_hits + rig.stats().misses; };
        for (int batch = 0; batch < 24; ++batch) {
            const bool faulty = batch % 8 == 3 || batch % 8 == 4;
            faults.fail = faulty ? 40 : 0;
            const uint64_t before = used();
            const int distinct = run_batch(rig, random);
            failed_batches += distinct < 0;
            if (distinct >= 0) CHECK(used() - before == distinct);
            if (batch % 8 != 5 && !faulty)
                REQUIRE(distinct >= 0);  // a read that began under the fault may still fail one batch
            int resident = 0;
            for (const auto& count : rig.stats().resident) resident += count;
            REQUIRE(resident <= rig.layout.slots());
        }
        CHECK(faults.most_in_flight <= rig.streamer->settings().reads_in_flight);
        evictions += rig.stats().evictions;
        prefetch_hits += rig.stats().prefetch_hits;
        ram_hits += rig.stats().ram_hits;
    }
    CHECK(std::min({failed_batches, evictions, prefetch_hits, ram_hits}) > 0);
}

TEST_CASE("two contexts take turns on one streamer") {
    const ToyModel model(kLayers, kExperts, kTopK);
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=12"}), false, fake_drive(faults));
    const auto work = [&](int seed) {
        std::mt19937 random(seed);
        for (int batch = 0; batch < 30; ++batch) CHECK(run_batch(rig, random) > 0);
    };
    std::thread other(work, 1);
    work(2);
    other.join();
}
