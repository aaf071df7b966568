// Linux's own engines and figures.
#include "platform/linux/system.h"

#include <fcntl.h>
#include <liburing.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/on_disk.h"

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
    std::vector<Hole> holes() const override { return {}; }
    int descriptor(bool direct) const override { return to >= 0 ? to.load() : real_->descriptor(direct); }

    std::atomic<int> to{-1};

private:
    const std::shared_ptr<const LinuxFile> real_;
};

struct Divertible : OnDisk {
    Divertible() { index.shards[0] = first; }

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

std::pair<std::unique_ptr<Connection>, std::unique_ptr<Connection>> test::connected_pair() {
    int ends[2];
    REQUIRE(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0);
    std::pair shared(share_socket(ends[0]), share_socket(ends[1]));
    close(ends[0]), close(ends[1]);
    return shared;
}

TEST_CASE_FIXTURE(Divertible,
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

TEST_CASE_FIXTURE(Divertible, "a read that io_uring holds is given up, and harms nothing after closing" *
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

TEST_CASE_FIXTURE(Divertible, "a lasting submit error moves the reads to threads" * doctest::skip(!has_uring())) {
    Rig rig = start({"SLOTS=8", "ENGINE=uring"});
    std::thread([&] {
        forbid_entering_rings();
        CHECK(rig.run({0, 1}) == "");
    }).join();
    CHECK(rig.streamer->report().engine == "threads");
    CHECK(rig.count_lines("takes no more reads") == 1);
}

TEST_CASE("the tightest cgroup above the process sets the memory, in v1 and v2") {
    const Folder root;
    root.write("proc/meminfo", "MemTotal: 8000 kB\nMemFree: 1 kB\nMemAvailable: 6000 kB\n");
    CHECK(read_host_memory(root.path()).available == 6000 << 10);
    root.write("proc/self/cgroup", "0::/outer/inner\n");
    root.write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
    root.write("sys/fs/cgroup/outer/memory.max", "5000\n");
    root.write("sys/fs/cgroup/outer/memory.current", "3000\n");
    root.write("sys/fs/cgroup/outer/memory.stat", "anon 2000\ninactive_file 700\nactive_file 300\n");
    CHECK(read_host_memory(root.path()).available == 3000);
    root.write("proc/self/cgroup", "5:cpu,memory:/docker/abc\n");
    root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4000\n");
    root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1500\n");
    CHECK(read_host_memory(root.path()).available == 2500);
    CHECK(read_host_memory(root.path()).limited);
}

TEST_CASE("ZFS's cache counts as available, down to its minimum") {
    const Folder root;
    root.write("proc/meminfo", "MemTotal: 8000 kB\nMemAvailable: 1000 kB\n");
    root.write("proc/spl/kstat/zfs/arcstats",
               "13 1 0x01 123 33456 1 2\nname type data\nc_min 4 1024\nsize 4 5120\ndata_size 4 4000\n");
    CHECK(read_host_memory(root.path()).available == 1004 << 10);
}
