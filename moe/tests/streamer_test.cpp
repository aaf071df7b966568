// Batches, reads and faults, in virtual time.
#include <numeric>

#include "tests/simulated.h"

using namespace moe;
using namespace moe::test;

namespace {

Streamer::Batch cancelled() {
    return {0, nullptr, false, false, [](uint64_t) { return true; }};
}

}  // namespace

TEST_CASE_FIXTURE(Simulated, "a batch reads no part twice, even in passes") {
    for (const char* slots : {"SLOTS=2", "SLOTS=6", "SLOTS=20"}) {
        machine.offsets.clear();
        CHECK(start({slots, "CHUNK_KB=0"}).run({0, 1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4, 3, 2, 1, 0, 0, 1}) == "");
        CHECK(machine.offsets.size() == 32 * 3);
    }
}

TEST_CASE_FIXTURE(Simulated, "gate and up are read before down, and can run before it lands") {
    Rig rig = start({"SLOTS=8", "CHUNK_KB=0"}, Slots::Gpu);
    const int32_t ids[] = {2, 5};
    int32_t slots[2];
    rig.streamer->begin_batch({1, nullptr, false, false, {}});
    rig.streamer->route(0, ids, sizeof ids, 2, 1, {});
    CHECK(!rig.streamer->remap(0, 2, 2, slots));  // asked for by down's stream
    CHECK(rig.streamer->remap(0, 2, 3, slots));
    CHECK(rig.streamer->end_batch() == "");
    std::vector<uint64_t> expected;
    for (const Part& part : index.layers[0].parts) {
        for (const int expert : ids) expected.push_back(round_down(part.offset(expert), 4096));
    }
    CHECK(machine.offsets == expected);
}

TEST_CASE("a prompt's sweep leaves the hot experts in their slots") {
    Simulated simulated(ToyModel(8, 16, 2));
    Rig rig = simulated.start({"SLOTS=56"});
    for (int token = 0; token < 20; ++token) rig.run({3, 9});
    std::vector<int32_t> prompt;
    for (int token = 0; token < 40; ++token)
        prompt.insert(prompt.end(), {token < 8 ? 2 * token : 3, token < 8 ? 2 * token + 1 : 9});
    rig.run(prompt);
    const uint64_t misses = rig.stats().misses;
    rig.run({3, 9});
    CHECK(misses == 8 * 16);
    CHECK(rig.stats().misses == misses);
}

TEST_CASE_FIXTURE(Simulated, "a draft's verification is decode at any length") {
    Rig rig = start({"SLOTS=8"});
    rig.run(std::vector<int32_t>(2 * 20, 1));
    rig.run(std::vector<int32_t>(2 * 30, 1), {0, nullptr, true, false, {}});
    CHECK(rig.stats().prompt_tokens == 20);
    CHECK(rig.stats().decode_tokens == 30);
}

TEST_CASE_FIXTURE(Simulated, "a layer with all its experts in GPU slots needs no hand-over") {
    Rig rig = start({"SLOTS=100%", "WARM=1"}, Slots::Gpu);
    CHECK(rig.run({7, 0}) == "");
    machine.pass(kSecond);
    CHECK(rig.run({6, 3}) == "");
    CHECK(rig.stats().handovers == 4);
    CHECK(rig.stats().hits == 8);
}

TEST_CASE_FIXTURE(Simulated, "a failing read is tried three times, names its file, and is forgotten") {
    Rig rig = start({"SLOTS=100%", "IO=1"});
    machine.faults().fail = 100;
    const std::string error = rig.run({0, 1});
    CHECK(contains(error, "toy-00001"));
    CHECK(contains(error, "Input/output error"));
    machine.pass(kSecond);
    CHECK(rig.stats().read_errors % 3 == 0);
    CHECK(rig.stats().read_errors <= 3 * 6);
    machine.faults().fail = 0;
    CHECK(rig.run({0, 1}) == "");
    CHECK(rig.stats().hits == 0);
}

TEST_CASE_FIXTURE(Simulated, "an exception on a reader's thread fails the batch with its message") {
    Rig rig = start({"SLOTS=8"}, Slots::Gpu);
    rig.gpus[0]->lost = true;
    CHECK(contains(rig.run({0, 1}), "the device is lost"));
}

TEST_CASE_FIXTURE(Simulated, "O_DIRECT refused at the first read gives the same bytes and one warning") {
    machine.faults().refuse_direct = true;
    Rig rig = start({"SLOTS=8"});
    CHECK(rig.run({6, 7}) == "");
    CHECK(rig.count_lines("") == 1);
    CHECK(!rig.streamer->report().direct_io);
}

TEST_CASE_FIXTURE(Simulated, "a stalled read can be given up, and its slot is not reused until it returns") {
    Rig rig = start({"SLOTS=4"});
    machine.faults().stall = true;
    CHECK(contains(rig.run({0, 1}, cancelled()), "stalled"));
    CHECK(contains(rig.run({2, 3}, cancelled()), "stalled"));
    machine.faults().stall = false;
    CHECK(rig.run({2, 3}) == "");
}

TEST_CASE_FIXTURE(Simulated, "every read has a deadline") {
    machine.faults().stall = true;
    CHECK(contains(start({"SLOTS=4"}).run({0, 1}), "stalled for 60."));
    CHECK(contains(error_of([&] { read_bytes(machine, index.shards[0], 0, 10); }), "stalled for 60."));
    CHECK(machine.kept() == 2);
}

TEST_CASE_FIXTURE(Simulated, "a read that comes back after closing runs no rewrite") {
    Rig rig = start({"SLOTS=4"});
    machine.faults().stall = true;
    rig.run({0, 1}, cancelled());
    rig.streamer.reset();
    CHECK(machine.kept() == 1);
    machine.faults().stall = false;
    machine.pass(kSecond);
    CHECK(rig.rewrites == 0);
}

TEST_CASE_FIXTURE(Simulated, "batches fail while the file's time differs, and recover when it is back") {
    Rig rig = start({"SLOTS=100%"});
    CHECK(rig.run({0, 1}) == "");
    ++machine.inode(index.shards[1]->path()).modified_ns;
    CHECK(contains(rig.run({0, 1}), "00002-of-00002.gguf has changed"));
    --machine.inode(index.shards[1]->path()).modified_ns;
    CHECK(rig.run({0, 2}) == "");
}

TEST_CASE_FIXTURE(Simulated, "demand goes ahead of guesses, and the nearer guess ahead of the further") {
    Stats stats;
    const Pages memory(4 * 4096);
    Read reads[4];
    const Reader::Owner reader =
        Reader::open(machine, index.shards, {settings_of({"SLOTS=1", "IO=1"}), 4096, 4096}, stats, {});
    for (uint64_t i = 0; i < 4; ++i) {
        reads[i].aim(index.shards, 0, i * 4096, 4096);
        reads[i].blocks = memory.data() + i * 4096;
        reader->want(reads[i], {i == 3 ? Priority::Demand : Priority::Guess, 9 - i});
    }
    reader->kick();
    reader->cancel(reads[1]);
    reader->require(reads[0], {});
    CHECK(machine.offsets == std::vector<uint64_t>{3 * 4096, 2 * 4096, 0});
    CHECK(reads[1].state == Read::State::Empty);
}

TEST_CASE_FIXTURE(Simulated, "a paced drive does not bank idle time") {
    machine.faults().gb_per_s = 100;
    Rig rig = start({"SLOTS=8", "PACE=0.01"});
    machine.pass(10 * kSecond);
    const uint64_t before = machine.now_ns();
    rig.run({0, 1});
    CHECK(rig.stats().bytes_read / double(machine.now_ns() - before) == doctest::Approx(0.0098).scale(0).epsilon(0.02));
}

TEST_CASE_FIXTURE(Simulated, "a hot set is refilled once the server is ready, and not before") {
    start({"SLOTS=8", "WARM=1"}).run({4, 5});
    Rig rig = start({"SLOTS=8", "WARM=1"});
    machine.pass(10 * kSecond);
    CHECK(rig.stats().bytes_read == 0);
    rig.streamer->ready();
    machine.pass(2 * kSecond);
    rig.run({4, 5});
    CHECK(rig.stats().hits == 8);
}

TEST_CASE_FIXTURE(Simulated, "a refill leaves alone the pin of a part-read expert that is being kept") {
    const Settings settings = settings_of({"SLOTS=4"});
    const Layout layout = lay_out(index, std::vector<Placement>(4), *settings.slots, false);
    Stats stats(4);
    Supply supply(machine, index, layout, make_host_stores(index, layout, UINT64_MAX, false, {}), settings, {}, stats,
                  {});
    Cache cache(layout.shape(index), make_policy(settings.policy, layout.shape(index)), supply, stats);
    const int32_t ids[] = {0, 1, 2, 3};
    REQUIRE(cache.route({0, ids, 2, 2, false}, {}) == 2);
    cache.acquire(0, 0, {});
    machine.pass(kSecond);
    cache.release(true);
    cache.stage(0, 1);
    cache.refill({0, 0, 0});
    machine.pass(kSecond);
    cache.loading();
    cache.stage(0, 0);
    CHECK_NOTHROW(cache.route({0, ids + 2, 2, 1, false}, {}));
}

TEST_CASE_FIXTURE(Simulated, "a refill completes an expert whose guess proves wrong") {
    const Settings settings = settings_of({"SLOTS=100%", "IO=1"});
    const Layout layout = lay_out(index, std::vector<Placement>(4), *settings.slots, false);
    Stats stats(4);
    Supply supply(machine, index, layout, make_host_stores(index, layout, UINT64_MAX, false, {}), settings, {}, stats,
                  {});
    Cache cache(layout.shape(index), make_policy(settings.policy, layout.shape(index)), supply, stats);
    const int32_t ids[] = {0, 1};
    cache.prefetch(0, {2, 3}, Cache::Reason::Guess, {});
    REQUIRE(cache.refill({0, 2, 0}));
    cache.route({0, ids, 2, 1, false}, {});
    machine.pass(kSecond);
    REQUIRE(cache.refill({0, 3, 0}));
    machine.pass(kSecond);
    std::vector<Cache::Prospect> prospects;
    cache.survey(0, prospects);
    for (const int expert : {2, 3}) CHECK(prospects[expert].whereabouts == Cache::Whereabouts::Slot);
}
