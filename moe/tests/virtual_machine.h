// The environment's twin. Files, drives, the clock and every thread run on the caller's, in virtual time: whoever waits
// runs the events that come due. All chance comes from one seed, so a seed replays exactly.
#pragma once

#include <map>
#include <random>

#include "os/environment.h"

namespace moe::test {

// What a file's drive does. A test may change it at any time.
struct Faults {
    int delay = 0, cut = 0, interrupt = 0, fail = 0;  // chances in percent
    bool refuse_direct = false, stall = false;
    double gb_per_s = 0.1;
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
    uint32_t draw(uint32_t below) { return random_() % below; }

    std::vector<uint64_t> offsets;  // of the reads, as submitted
    uint64_t history = 0;           // a hash of when each came back, and with what
    size_t kept() const { return kept_.size(); }

    bool exists(const std::string& path) override;
    SharedFile open(const std::string& path) override;
    std::unique_ptr<Output> create(const std::string& path, uint64_t kept) override;
    void replace(const std::string& path, std::string_view content) override { create(path, 0)->append(content); }
    void rename(const std::string& from, const std::string& to) override;
    void remove(const std::string& path) override { inodes_.erase(path); }
    std::string cache_folder() override { return "/home/cache"; }
    std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options, ReadQueue::Completion) override;
    uint64_t now_ns() override { return now_; }
    void sleep_until(uint64_t ns) override;
    HostMemory memory() override { return {available, available, false}; }
    uint64_t available = GiB;
    int cores() override { return 4; }
    std::unique_ptr<Signal> make_signal() override;
    std::unique_ptr<Worker> start_worker(const char* name, Worker::Step step) override;
    void keep_forever(std::shared_ptr<void> object) override { kept_.push_back(std::move(object)); }

private:
    class Queue;
    class Sleeper;
    class Thread;

    void schedule(uint64_t at, std::function<void()> event) { events_.emplace(at, std::move(event)); }
    // False if none is due by then.
    bool run_one(uint64_t until);

    std::minstd_rand random_;
    const uint32_t alignment_;
    uint64_t now_ = kSecond;
    int in_flight_ = 0;
    std::multimap<uint64_t, std::function<void()>> events_;
    std::map<std::string, std::shared_ptr<Faults>> faults_;
    std::map<std::string, std::shared_ptr<Inode>> inodes_;
    std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace moe::test
