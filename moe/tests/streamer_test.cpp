#include "tests/toy_model.h"

using namespace moe;
using namespace moe::test;

TEST_CASE("both real engines read unaligned experts up to the end of the file") {
    const ToyModel model;
    for (const char* engine : {"ENGINE=uring", "ENGINE=threads"}) {
        const Settings settings = settings_of({"SLOTS=8", engine});
        for (const bool gpu : {false, true}) {
            Rig rig(model, settings, gpu, real_drive(settings.engine, [](const std::string&) {}));
            for (int expert = 0; expert < 8; expert += 2) CHECK(rig.run_token({expert, expert + 1}) == "");
            CHECK(rig.stats().misses == 32);
            CHECK(rig.stats().evictions == 24);
        }
    }
}

TEST_CASE("a batch reads no part twice, even in passes") {
    const ToyModel model;
    for (const char* slots : {"SLOTS=2", "SLOTS=6", "SLOTS=20"}) {
        Faults faults;
        Rig rig(model, settings_of({slots, "CHUNK_KB=0"}), false, fake_drive(faults));
        CHECK(rig.run_token({0, 1, 2, 3, 4, 5, 6, 7, 7, 6, 5, 4, 3, 2, 1, 0, 0, 1}) == "");
        CHECK(faults.offsets.size() == 32 * 3);
    }
}

TEST_CASE("a prompt's sweep leaves the hot experts in their slots") {
    const ToyModel model(8, 16, 2);
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=56"}), false, fake_drive(faults));
    for (int token = 0; token < 20; ++token) rig.run_token({3, 9});
    std::vector<int32_t> prompt;
    for (int token = 0; token < 40; ++token)
        prompt.insert(prompt.end(), {token < 8 ? 2 * token : 3, token < 8 ? 2 * token + 1 : 9});
    rig.run_token(prompt);
    const uint64_t misses = rig.stats().misses;
    rig.run_token({3, 9});
    CHECK(misses == 8 * 16);
    CHECK(rig.stats().misses == misses);
}

TEST_CASE("a failing read is tried three times, names its file, and is forgotten") {
    const ToyModel model;
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=100%", "IO=1"}), false, fake_drive(faults));
    faults.fail = 100;
    const std::string error = rig.run_token({0, 1});
    CHECK(contains(error, "shard0"));
    CHECK(contains(error, "Input/output error"));
    CHECK(rig.streamer->stop());
    CHECK(rig.stats().read_errors % 3 == 0);
    CHECK(rig.stats().read_errors <= 3 * 6);
    faults.fail = 0;
    CHECK(rig.run_token({0, 1}) == "");
    CHECK(rig.stats().hits == 0);
}

TEST_CASE("O_DIRECT refused at the first read gives the same bytes and one warning") {
    const ToyModel model;
    Faults faults;
    faults.refuse_direct = true;
    Rig rig(model, settings_of({"SLOTS=8"}), false, fake_drive(faults));
    CHECK(rig.run_token({6, 7}) == "");
    CHECK(rig.lines.size() == 1);
    CHECK(!rig.streamer->report().direct_io);
}

TEST_CASE("a stalled read can be given up, and its slot is not reused until it returns") {
    const ToyModel model;
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=4"}), false, fake_drive(faults));
    const auto cancel = [](uint64_t) { return true; };
    faults.stall = true;
    CHECK(contains(rig.run_token({0, 1}, cancel), "stalled"));
    CHECK(contains(rig.run_token({2, 3}, cancel), "stalled"));
    faults.stall = false;
    CHECK(rig.run_token({2, 3}) == "");
}

TEST_CASE("batches fail while the file's time differs, and recover when it is back") {
    const ToyModel model;
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=100%"}), false, fake_drive(faults));
    const std::string path = model.shards[1]->path();
    const auto time = std::filesystem::last_write_time(path);
    CHECK(rig.run_token({0, 1}) == "");
    std::filesystem::last_write_time(path, time + std::chrono::seconds(1));
    CHECK(contains(rig.run_token({0, 1}), "shard1 has changed"));
    std::filesystem::last_write_time(path, time);
    CHECK(rig.run_token({0, 2}) == "");
}

TEST_CASE("demand goes ahead of guesses, which wait until no demand is outstanding") {
    const ToyModel model;
    Faults faults;
    Stats stats;
    const Pages memory(3 * 4096);
    Read reads[3];
    Reader reader(fake_drive(faults), {4, 4096, nullptr, nullptr}, stats, [](const std::string&) {});
    faults.stall = true;
    for (int i = 0; i < 3; ++i) {
        reads[i].shard = model.shards[0].get();
        reads[i].offset = i * 4096;
        reads[i].bytes = 4096;
        reads[i].blocks = memory.data() + i * 4096;
        reader.want(reads[i], i == 2 ? Priority::Demand : Priority::Guess);
    }
    reader.kick();
    reader.cancel(reads[1]);
    CHECK(faults.offsets == std::vector<uint64_t>{8192});
    faults.stall = false;
    CHECK(reader.wait(reads[0], 5'000'000'000));
    CHECK(faults.offsets == std::vector<uint64_t>{8192, 0});
    CHECK(reads[1].state == Read::State::Empty);
}

TEST_CASE("the RAM tier and the slots together hold each expert once") {
    const ToyModel model;
    Faults faults;
    Rig rig(model, settings_of({"SLOTS=16", "RAM=1M", "POLICY=g-lru"}), true, fake_drive(faults));
    for (int expert = 0; expert < 6; expert += 2) rig.run_token({expert, expert + 1});
    const uint64_t read = rig.stats().bytes_read;
    for (int expert = 0; expert < 6; expert += 2) rig.run_token({expert, expert + 1});
    CHECK(rig.stats().ram_hits == 24);  // 24 experts, of which the tier has room for only 16
    CHECK(rig.stats().bytes_read == read);
}

TEST_CASE("a hot set is refilled once the server is ready, and not before") {
    const ToyModel model;
    setenv("XDG_CACHE_HOME", model.folder.path().c_str(), 1);
    Faults faults;
    Rig(model, settings_of({"SLOTS=8", "WARM=1"}), false, fake_drive(faults)).run_token({4, 5});
    Rig rig(model, settings_of({"SLOTS=8", "WARM=1"}), false, fake_drive(faults));
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    CHECK(rig.stats().bytes_read == 0);
    rig.streamer->ready();
    for (int i = 0; i < 1000 && rig.stats().refilled < 8; ++i)
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
    rig.run_token({4, 5});
    CHECK(rig.stats().hits == 8);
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
