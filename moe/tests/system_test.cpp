// Real files, engines and threads: what ThreadSanitizer is for.
#include "platform/linux/system.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/rig.h"

using namespace moe;
using namespace moe::test;

namespace {

bool has_uring() {
    io_uring ring;
    if (io_uring_queue_init(1, &ring, 0) != 0) return false;
    io_uring_queue_exit(&ring);
    return true;
}

// A real file whose reads can be sent to another descriptor, so that the kernel itself fails or stalls them.
class Diverted final : public LinuxFile {
public:
    explicit Diverted(SharedFile real) : real_(std::static_pointer_cast<const LinuxFile>(real)) {
        facts_ = real_->facts();
    }

    bool unchanged() const override { return true; }
    bool direct(uint64_t offset, uint64_t bytes) const override { return real_->direct(offset, bytes); }
    void give_up_direct() const override { real_->give_up_direct(); }
    void drop_from_page_cache(uint64_t, uint64_t) const override {}
    std::string read(uint64_t offset, uint64_t bytes) const override { return real_->read(offset, bytes); }
    std::string lasting_name() const override { return real_->lasting_name(); }
    int descriptor(bool direct) const override { return to >= 0 ? to.load() : real_->descriptor(direct); }

    std::atomic<int> to{-1};

private:
    const std::shared_ptr<const LinuxFile> real_;
};

struct OnDisk {
    OnDisk() { index.shards[0] = first; }

    Rig start(std::vector<std::string> variables, Slots slots = Slots::Host) {
        return Rig(system_environment(), model, index, settings_of(std::move(variables)), slots);
    }

    const Folder folder;
    const ToyModel model;
    Index index = model.install(system_environment(), folder.path());
    const std::shared_ptr<Diverted> first = std::make_shared<Diverted>(index.shards[0]);
};

void forbid_entering_rings() {
    sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_enter, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOMEM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    const sock_fprog program = {4, rules};
    CHECK((prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) | prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program)) == 0);
}

}  // namespace

TEST_CASE_FIXTURE(OnDisk,
                  "both engines read unaligned experts to the end of the file, and report the kernel's errors") {
    const int directory = open(folder.path().c_str(), O_RDONLY);
    for (const std::string engine : {"uring", "threads"}) {
        for (const Slots slots : {Slots::Host, Slots::Gpu}) {
            Rig rig = start({"SLOTS=8", "ENGINE=" + engine}, slots);
            for (int expert = 0; expert < 8; expert += 2) CHECK(rig.run({expert, expert + 1}) == "");
            CHECK(rig.stats().misses == 32);
            CHECK(rig.stats().evictions == 24);
            first->to = directory;
            CHECK(contains(rig.run({0, 1}), "Is a directory"));
            first->to = -1;
            CHECK(rig.run({2, 3}) == "");
            CHECK(rig.streamer->report().engine == (has_uring() ? engine : "threads"));
        }
    }
    close(directory);
}

TEST_CASE_FIXTURE(OnDisk, "a read that io_uring holds is given up, and harms nothing after closing" *
                              doctest::skip(!has_uring())) {
    int ends[2];
    REQUIRE(pipe(ends) == 0);
    Rig rig = start({"SLOTS=8", "ENGINE=uring", "CHUNK_KB=0"});
    first->to = ends[0];
    CHECK(contains(rig.run({0, 1}, {0, nullptr, false, false, [](uint64_t) { return true; }}), "stalled"));
    rig.streamer.reset();
    CHECK(rig.count_lines("has not answered") == 1);
    const std::string late(60000, 'x');
    CHECK(write(ends[1], late.data(), late.size()) > 0);
    close(ends[1]);
    usleep(100'000);
    CHECK(rig.rewrites == 0);
    close(ends[0]);
}

TEST_CASE_FIXTURE(OnDisk, "a lasting submit error moves the reads to threads" * doctest::skip(!has_uring())) {
    Rig rig = start({"SLOTS=8", "ENGINE=uring"});
    std::thread([&] {
        forbid_entering_rings();
        CHECK(rig.run({0, 1}) == "");
    }).join();
    CHECK(rig.streamer->report().engine == "threads");
    CHECK(rig.count_lines("takes no more reads") == 1);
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
                         seed % 3 ? "ENGINE=uring" : "ENGINE=threads", "PACE=5", "MIRRORS=" + folder.path()},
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
