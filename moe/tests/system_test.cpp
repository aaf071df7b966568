// Real files, engines and threads, which every system must treat alike: what ThreadSanitizer is for.
#include "tests/on_disk.h"

using namespace moe;
using namespace moe::test;

namespace {

std::string content_of(const std::string& path) {
    const SharedFile file = system_environment().open(path);
    return file->read(0, file->size() + 1);
}

}  // namespace

TEST_CASE("files are made, replaced, listed and removed under a long path") {
    Environment& system = system_environment();
    const Folder top;
    const std::string folder = top.path() + "/" + std::string(150, 'a') + "/" + std::string(150, 'b');
    const std::string name = "na\xC3\xAFve \xE6\xA8\xA1\xE5\x9E\x8B", path = folder + "/" + name;
    CHECK(system.list(folder).empty());
    CHECK_THROWS_AS(system.open(path), Missing);
    CHECK_THROWS_AS(system.create(path, 0), Missing);
    system.replace(path, "old");
    system.replace(path, "one\ntwo");
    system.create(path, 4)->append("three");
    CHECK(content_of(path) == "one\nthree");
    CHECK(system.list(folder) == std::vector{name});
    CHECK(system.list(path).empty());
    CHECK((system.status(folder)->folder && system.status(path)->regular));
    CHECK(contains(error_of([&] { system.open(folder); }), "not a regular file"));

    CHECK(system.set_modified(path, 1'700'000'000'123'456'700));
    CHECK(system.open(path)->facts().modified_ns == 1'700'000'000'123'456'700);
    system.remove(folder);
    CHECK(system.exists(path));
    system.remove(path);
    system.remove(folder);
    CHECK((!system.exists(folder) && !system.set_modified(path, 0)));
    CHECK_THROWS_AS(system.rename(path, top.path() + "/other"), Missing);
}

TEST_CASE("a sealed file can be dated and removed while it is read") {
    Environment& system = system_environment();
    const Folder top;
    const std::string path = top.path() + "/store/key/file";
    system.create_private(path)->append("state");
    CHECK_THROWS_AS(system.create_private(path), Error);
    SharedFile file = system.open_sealed(path);
    CHECK(system.set_modified(path, kSecond));
    CHECK(file->read(0, 9) == "state");
    system.remove(path);
    CHECK(file->unchanged());
    file.reset();
    CHECK(!system.exists(path));
}

TEST_CASE("memory that was released comes back as zeros, and its neighbours keep their bytes") {
    const Pages pages(MiB);
    pages.lock();
    memset(pages.data(), 1, MiB);
    pages.allow_holes(true);
    pages.release(64 * KiB - 1, 128 * KiB + 2);
    pages.restore(64 * KiB - 1, 128 * KiB + 2);
    pages.populate(0, 2 * MiB);
    CHECK(std::count(pages.data(), pages.data() + MiB, 0) == 128 * KiB);
}

TEST_CASE("shutting a connection down ends a receive at both ends, and patience ends one that waits") {
    const auto [here, there] = connected_pair();
    char byte = 0;
    CHECK((here->send("x", 1) && !there->hung_up() && there->receive(&byte, 1) && byte == 'x'));
    std::thread waiting([&, &here = here] { CHECK(!here->receive(&byte, 1)); });
    system_environment().sleep_until(system_environment().now_ns() + 20 * kMillisecond);
    here->shut_down();
    waiting.join();
    CHECK((!there->receive(&byte, 1) && there->hung_up()));

    const auto silent = connected_pair();
    silent.first->set_patience(20 * kMillisecond);
    CHECK(!silent.first->receive(&byte, 1));
}

TEST_CASE_FIXTURE(OnDisk, "only the batch's own thread asks whether it is cancelled") {
    Rig rig = start({"SLOTS=8", "PACE=0.001", "CHUNK_KB=0"});
    const int32_t ids[] = {0, 1, 2, 3};
    std::atomic<int> asked{0};
    rig.streamer->begin_batch({2, nullptr, false, false, [&](uint64_t) { return ++asked < 0; }});
    rig.streamer->route(1, ids, 2 * sizeof(int32_t), 2, 2, {});
    rig.streamer->pin(0, 0);
    std::thread([&] { rig.streamer->wait(3, 2); }).join();  // 110 KB at 1 MB/s
    CHECK(rig.streamer->end_batch() == "");
    CHECK(asked == 0);
}

TEST_CASE_FIXTURE(OnDisk, "two contexts take turns, beside the predictor, the RAM tier and a mirror") {
    for (int seed = 0; seed < rounds(6); ++seed) {
        Rig rig = start({format("SLOTS=%d", 6 + seed % 3 * 9), "PREFETCH=2", seed % 4 == 1 ? "RAM=100K" : "RAM=1M",
                         seed % 3 ? "ENGINE=auto" : "ENGINE=threads", "PACE=5", "MIRRORS=" + folder.path()},
                        seed % 2 ? Slots::Gpu : Slots::Host);
        rig.describe_routers();
        const auto work = [&](int salt) {
            std::minstd_rand random(2 * seed + salt);
            for (int batch = 0; batch < 30; ++batch) CHECK(rig.run_random(random, batch % 8 ? 1 : 20, 0.4f) > 0);
        };
        std::thread other(work, 1);
        work(2);
        other.join();
        CHECK(rig.stats().mirror_bytes > 0);
    }
}
