// The environment's twin. Files, drives, the clock and threads run one at a time, in virtual time: whoever waits runs
// the events that come due. All chance comes from one seed, so a seed replays exactly.
#pragma once

#include <map>
#include <random>

#include "engine/os/environment.h"
#include "tests/fiber.h"

namespace moe::test {

// What a file's drive does. A test may change it at any time.
struct Faults {
    int delay = 0, cut = 0, interrupt = 0, fail = 0;  // chances in percent
    uint32_t longest_delay_ns = 3 * kMillisecond;
    bool refuse_direct = false, stall = false;
    double gb_per_s = 0.1;
    // For the calls that block.
    int refuse_open = 0, fail_write = 0;
    uint64_t write_ns = 0;  // for each piece that is written out
    bool stall_writes = false;
};

class VirtualMachine final : public Environment {
public:
    struct Inode {
        std::string content;
        uint64_t number = 0, modified_ns = 0;
        std::shared_ptr<Faults> faults;
    };

    explicit VirtualMachine(uint32_t seed = 0, uint32_t alignment = 4096) : random_(seed + 1), alignment_(alignment) {}
    // Lets the drives answer what they still hold.
    ~VirtualMachine() override;

    // A path's first folder is its drive.
    Faults& faults(const std::string& drive = "/model");
    Inode& inode(const std::string& path) { return *inodes_.at(path); }
    void pass(uint64_t ns) { sleep_until(now_ + ns); }
    // The test cannot block on a lock that such a worker sleeps with.
    void finish_step_of(const std::string& worker) {
        while (in_a_step_[worker] > 0) pass(kMillisecond);
    }
    uint32_t draw(uint32_t below) { return random_() % below; }

    // Workers that start from now on can wait while the test goes on, as real threads do. It is slower.
    bool workers_block = false;
    // How long another program keeps the test's core, once a wait for a signal has let go of it.
    uint64_t busy_slice_ns = 0;
    int drive_calls_by_test = 0;  // that could block, and that no worker made
    const std::map<std::string, std::shared_ptr<Inode>>& inodes() const { return inodes_; }

    std::vector<uint64_t> offsets;  // of the reads, as submitted
    uint64_t history = 0;           // a hash of when each came back, and with what
    uint64_t overtaken = 0;         // reads that came back after one that was submitted later
    size_t kept() const { return kept_.size(); }

    std::optional<FileStatus> status(const std::string& path) override;
    std::vector<std::string> list(const std::string& folder) override;
    std::string absolute(const std::string& path) override { return path; }
    SharedFile open(const std::string& path) override { return open(path, false); }
    SharedFile open_sealed(const std::string& path) override { return open(path, true); }
    std::unique_ptr<Output> create_private(const std::string& path) override;
    std::unique_ptr<Scratch> make_scratch() override { throw Error("only upstream's code takes such a file"); }
    bool set_modified(const std::string& path, uint64_t date_ns) override;
    std::unique_ptr<Output> create(const std::string& path, uint64_t kept) override;
    void replace(const std::string& path, std::string_view content) override { create(path, 0)->append(content); }
    void rename(const std::string& from, const std::string& to) override;
    void remove(const std::string& path) override;
    std::string cache_folder() override { return "/home/cache"; }
    std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options, ReadQueue::Completion) override;
    uint64_t now_ns() override { return now_; }
    uint64_t date_ns() override { return now_ + 1'000'000 * kSecond; }
    uint64_t random_seed() override { return random_(); }
    void sleep_until(uint64_t ns) override;
    HostMemory memory() override { return {available, available, false, commit}; }
    uint64_t available = GiB, commit = UINT64_MAX;
    int cores() override { return 4; }
    std::unique_ptr<Signal> make_signal() override;
    std::unique_ptr<Worker> start_worker(const char* name, Worker::Step step) override;
    void keep_forever(std::shared_ptr<void> object) override { kept_.push_back(std::move(object)); }

private:
    class Opened;
    class Written;
    class Queue;
    class Sleeper;
    class Thread;

    SharedFile open(const std::string& path, bool sealed);
    bool happens(int chance) { return chance > 0 && int(draw(100)) < chance; }
    // Other threads may run before any such call.
    void use_drive(uint64_t ns = 0);
    // On a worker that can block: until that time, or until what it returns is called.
    std::function<void()> alarm(uint64_t ns);
    void resume(Fiber& fiber);
    void schedule(uint64_t at, std::function<void()> event) { events_.emplace(at, std::move(event)); }
    // False if none is due by then.
    bool run_one(uint64_t until);

    std::minstd_rand random_;
    const uint32_t alignment_;
    uint64_t now_ = kSecond;
    int in_flight_ = 0;
    Fiber* running_ = nullptr;              // or else the test
    std::map<std::string, int> in_a_step_;  // workers, by name
    std::multimap<uint64_t, std::function<void()>> events_;
    std::map<std::string, std::shared_ptr<Faults>> faults_;
    std::map<std::string, std::shared_ptr<Inode>> inodes_;
    std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace moe::test
