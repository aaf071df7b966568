#include <numeric>

#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

TEST_CASE("good predictions keep the drive busy while the layers compute") {
    const auto share_of_limit = [](const char* prefetch) {
        Simulated simulated(ToyModel(16, 32, 2));
        Rig rig = simulated.start({"SLOTS=25%", "CHUNK_KB=0", prefetch}, Slots::Gpu);
        rig.describe_routers();
        rig.compute = [&] { simulated.machine.pass(50 * kMicrosecond); };
        simulated.time_a_token(rig);
        const uint64_t before = simulated.machine.now_ns(), read = rig.stats().bytes_read;
        std::minstd_rand random(5);
        for (int token = 0; token < 20; ++token) rig.run_random(random, 1, 0);
        return (rig.stats().bytes_read - read) / 0.1 / (simulated.machine.now_ns() - before);
    };
    CHECK(share_of_limit("PREFETCH=0") < 0.8);
    CHECK(share_of_limit("PREFETCH=auto") > 0.9);
}

TEST_CASE_FIXTURE(Simulated, "a router that cannot be read turns prediction off, and fails no batch") {
    Rig rig = start({"SLOTS=8", "PREFETCH=2"});
    const Index elsewhere = model.install(machine, "/routers");
    machine.faults("/routers").fail = 100;
    for (int layer = 0; layer < 4; ++layer) {
        rig.streamer->predictor().describe_router(layer, [&](const Impatience& impatient) {
            read_bytes(machine, elsewhere.shards[0], 0, 100, impatient);
            return Router();
        });
    }
    time_a_token(rig);
    CHECK(rig.count_lines("prediction is off") == 1);
    CHECK(!rig.streamer->wants_input(0));
}

TEST_CASE_FIXTURE(Simulated, "a layer that routes by token id is read as its batch begins") {
    Rig rig = start({"SLOTS=100%"});
    rig.streamer->predictor().describe_table(3, [](const Impatience&) { return RouteTable{2, {0, 1, 6, 7}}; });
    rig.run({0, 1});
    machine.pass(kSecond);
    for (const int32_t token : {1, 2, -1}) rig.run({6, 7}, {0, &token, false, false, {}});
    CHECK(rig.stats().prefetched == 2);
    CHECK(rig.stats().prefetch_hits == 2);
}

TEST_CASE("the drive reads on between tokens, for what usually comes next") {
    Simulated simulated(ToyModel(4, 32, 2));
    Rig rig = simulated.start({"SLOTS=48"});
    for (int token = 0; token < 200; ++token) {
        rig.run({token % 16 * 2, token % 16 * 2 + 1});
        simulated.machine.pass(10 * kMillisecond);
    }
    CHECK(rig.stats().prefetch_hits > 100);
}

TEST_CASE("the throttle sleeps while guesses lose, and stays awake while they pay") {
    for (const bool pays : {false, true}) {
        Throttle throttle;
        Throttle::Ledger ledger;
        int awake = 0;
        for (int batch = 0; batch < 4000; ++batch) {
            awake += throttle.awake();
            ledger.batch_ns += 10'000'000;
            ledger.stall_ns += 2'000'000;
            ledger.missed_bytes += 4'000'000;
            (pays ? ledger.useful_bytes : ledger.wasted_bytes) += throttle.awake() * 4'000'000;
            throttle.after_batch(ledger);
        }
        CHECK((pays ? awake == 4000 : awake < 400));
    }
}

namespace {

// Two layers whose routers score an expert by its own column of the input.
Predictor mirroring(int width, float recall) {
    std::vector<float> identity(width * width);
    for (int i = 0; i < width; ++i) identity[i * width + i] = 1;
    Router router;
    router.weights = Matrix(identity, width);
    Predictor predictor(2, recall);
    for (const int layer : {0, 1}) {
        predictor.describe_router(layer, [router](const Impatience&) { return router; });
        predictor.load(layer, {});
    }
    return predictor;
}

// Over the last half of the tokens. `next` makes the second layer's input of the first's.
double recall_of(Predictor predictor, bool learns, const std::function<void(std::vector<float>&)>& next) {
    constexpr int kWidth = 64, kTopK = 4, kTokens = 600;
    std::minstd_rand random(2);
    int right = 0;
    for (int token = 1; token <= kTokens; ++token) {
        std::vector<float> input(kWidth);
        for (float& value : input) value = random() % 1000 / 500.f - 1;
        const std::vector<Guess> guesses = predictor.guess(0, 1, input.data(), kWidth, kTopK, learns ? token : 0);
        next(input);
        predictor.learn(1, input.data(), kWidth, token);
        for (int rank = 0; rank < kTopK && token > kTokens / 2; ++rank) {
            const auto is_better = [&](float value) { return value > input[guesses[rank].expert]; };
            right += std::count_if(input.begin(), input.end(), is_better) < kTopK;
        }
    }
    return right * 2.0 / kTokens / kTopK;
}

}  // namespace

TEST_CASE("the predictor learns what a layer adds, and is no worse for noise") {
    const auto rotate = [](std::vector<float>& x) {
        const float topic = std::accumulate(x.begin(), x.begin() + 16, 0.f) / 8;
        for (size_t i = 0; i < x.size(); ++i) x[i] += i % 2 ? topic : -topic;
    };
    CHECK(recall_of(mirroring(64, 1), true, rotate) > recall_of(mirroring(64, 1), false, rotate) + 0.05);
    CHECK(recall_of(mirroring(64, 1), true, [](std::vector<float>&) {}) == 1);
    const auto noise = [random = std::minstd_rand(9)](std::vector<float>& x) mutable {
        for (float& value : x) value += random() % 100 / 300.f;
    };
    CHECK(recall_of(mirroring(64, 1), true, noise) > recall_of(mirroring(64, 1), false, noise) - 0.02);
}

TEST_CASE("a benchmark can set the recall") {
    for (const float recall : {0.5f, 0.75f})
        CHECK(recall_of(mirroring(64, recall), false, [](std::vector<float>&) {}) ==
              doctest::Approx(recall).epsilon(0.05));
}
