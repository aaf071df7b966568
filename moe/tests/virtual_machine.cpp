#include "tests/virtual_machine.h"

#include <cstring>
#include <utility>

namespace moe::test {
namespace {

using Inode = VirtualMachine::Inode;

std::string drive_of(const std::string& path) {
    return path.substr(0, path.find('/', 1));
}

class VirtualFile final : public File {
public:
    VirtualFile(const std::string& path, std::shared_ptr<Inode> opened, uint32_t alignment) : inode(std::move(opened)) {
        facts_ = {path, inode->content.size(), inode->modified_ns, hash(drive_of(path)), inode->number, alignment};
    }

    bool unchanged() const override { return inode->modified_ns == facts_.modified_ns; }
    bool direct(uint64_t, uint64_t) const override { return direct_; }
    void give_up_direct() const override { direct_ = false; }
    void drop_from_page_cache(uint64_t, uint64_t) const override {}
    int descriptor(bool) const override { return -1; }

    const std::shared_ptr<Inode> inode;

private:
    mutable bool direct_ = true;
};

class VirtualOutput final : public Output {
public:
    explicit VirtualOutput(std::shared_ptr<Inode> inode) : inode_(std::move(inode)) {}

    void append(std::string_view bytes) override {
        inode_->content += bytes;
        ++inode_->modified_ns;
    }
    void sync() override {}

private:
    const std::shared_ptr<Inode> inode_;
};

}  // namespace

// Reads share a pipe, and the bytes land only as each is answered.
class VirtualMachine::Queue final : public ReadQueue {
public:
    Queue(VirtualMachine& machine, int depth, Completion completion)
        : machine_(machine), room_(depth), depth_(depth), completion_(std::move(completion)) {}
    ~Queue() override {
        if (room_ != depth_) abort();
    }

    void submit(Request* const* requests, size_t count) override {
        for (Request* const* each = requests; each != requests + count; ++each) {
            if (--room_ < 0) abort();
            ++machine_.in_flight_;
            machine_.offsets.push_back((*each)->offset);
            const Faults& faults = *inode_of(**each).faults;
            free_at_ =
                std::max(free_at_, machine_.now_ + 50 * kMicrosecond) + uint64_t((*each)->bytes / faults.gb_per_s);
            answer_at(free_at_ + (happens(faults.delay) ? machine_.draw(3 * kMillisecond) : 0), **each);
        }
    }

    const char* engine() const override { return "virtual"; }

private:
    static const Inode& inode_of(const Request& request) {
        return *static_cast<const VirtualFile*>(request.file)->inode;
    }
    bool happens(int chance) { return chance > 0 && int(machine_.draw(100)) < chance; }

    void answer_at(uint64_t time, Request& request) {
        machine_.schedule(time, [this, &request] {
            if (inode_of(request).faults->stall) return answer_at(machine_.now_ + 100 * kMillisecond, request);
            const int64_t result = serve(request);
            machine_.history = (machine_.history ^ machine_.now_ ^ request.offset << 32) * 0x100000001b3 + result;
            ++room_;
            --machine_.in_flight_;
            completion_(request, result);
        });
    }

    int64_t serve(const Request& request) {
        const std::string& content = inode_of(request).content;
        const Faults& faults = *inode_of(request).faults;
        const bool aligned =
            (request.offset | request.bytes | reinterpret_cast<uintptr_t>(request.into)) % machine_.alignment_ == 0;
        if (request.direct && (faults.refuse_direct || !aligned)) return -EINVAL;
        if (happens(faults.interrupt)) return -EINTR;
        const bool failed = happens(faults.fail);
        const uint64_t there = std::min<uint64_t>(request.bytes, minus(content.size(), request.offset));
        const uint64_t got = failed ? 0 : there > 1 && happens(faults.cut) ? 1 + machine_.draw(there - 1) : there;
        if (got) memcpy(request.into, &content[request.offset], got);
        memset(request.into + got, 0xEE, request.bytes - got);  // a read may leave anything in the rest
        return failed ? -EIO : int64_t(got);
    }

    VirtualMachine& machine_;
    int room_;
    const int depth_;
    const Completion completion_;
    uint64_t free_at_ = 0;
};

class VirtualMachine::Sleeper final : public Signal {
public:
    explicit Sleeper(VirtualMachine& machine) : machine_(machine) {}

    void notify() override {}
    bool wait(const std::function<bool()>& holds, uint64_t timeout_ns, uint64_t) override {
        for (const uint64_t deadline = machine_.now_ + timeout_ns; !holds();) {
            if (!machine_.run_one(deadline)) return false;
        }
        return true;
    }

private:
    VirtualMachine& machine_;
};

// It takes a while to wake, which is how its steps come to fall between any two of the batch's.
class VirtualMachine::Thread final : public Worker {
public:
    Thread(VirtualMachine& machine, Step step) : machine_(machine), step_(std::move(step)) { wake(); }

    void wake() override {
        if (running_)
            woken_ = true;
        else
            run_within(machine_.draw(200 * kMicrosecond));
    }

private:
    void run_within(uint64_t delay) {
        const uint64_t time = machine_.now_ + std::min(delay, 3600 * kSecond);
        if (time >= *due_) return;
        machine_.schedule(*due_ = time, [this, time, alive = std::weak_ptr(due_)] {
            if (alive.expired() || *due_ != time) return;
            *due_ = UINT64_MAX;
            running_ = true;
            const uint64_t pause = step_();
            running_ = false;
            if (std::exchange(woken_, false)) return wake();
            if (pause != kUntilWoken) run_within(1 + pause);
        });
    }

    VirtualMachine& machine_;
    const Step step_;
    const std::shared_ptr<uint64_t> due_ = std::make_shared<uint64_t>(UINT64_MAX);
    bool running_ = false, woken_ = false;
};

VirtualMachine::~VirtualMachine() {
    for (const auto& entry : faults_) entry.second->stall = false;
    while (in_flight_ > 0) run_one(UINT64_MAX);
}

bool VirtualMachine::run_one(uint64_t until) {
    const bool due = !events_.empty() && events_.begin()->first <= until;
    now_ = std::max(now_, due ? events_.begin()->first : until);
    if (due) events_.extract(events_.begin()).mapped()();
    return due;
}

void VirtualMachine::sleep_until(uint64_t ns) {
    while (run_one(ns)) {
    }
}

Faults& VirtualMachine::faults(const std::string& drive) {
    return *faults_.try_emplace(drive, std::make_shared<Faults>()).first->second;
}

bool VirtualMachine::exists(const std::string& path) {
    const std::string folder = path.size() > 2 && path.back() == '.' ? path.substr(0, path.size() - 1) : path + "/";
    const auto next = inodes_.lower_bound(folder);
    return inodes_.count(path) || (!path.empty() && next != inodes_.end() && next->first.rfind(folder, 0) == 0);
}

SharedFile VirtualMachine::open(const std::string& path) {
    if (!inodes_.count(path)) throw Error("cannot open " + path + ": " + describe_errno(ENOENT));
    return std::make_shared<VirtualFile>(path, inodes_[path], alignment_);
}

std::unique_ptr<Output> VirtualMachine::create(const std::string& path, uint64_t kept) {
    faults(drive_of(path));
    std::shared_ptr<Inode>& inode = inodes_[path];
    if (!inode) inode = std::make_shared<Inode>(Inode{"", hash(path), 0, faults_[drive_of(path)]});
    inode->content.resize(kept);
    return std::make_unique<VirtualOutput>(inode);
}

void VirtualMachine::rename(const std::string& from, const std::string& to) {
    inodes_[to] = inodes_.extract(from).mapped();
}

std::unique_ptr<ReadQueue> VirtualMachine::open_queue(const ReadQueue::Options& options,
                                                      ReadQueue::Completion completion) {
    return std::make_unique<Queue>(*this, options.depth, std::move(completion));
}

std::unique_ptr<Signal> VirtualMachine::make_signal() {
    return std::make_unique<Sleeper>(*this);
}

std::unique_ptr<Worker> VirtualMachine::start_worker(const char*, Worker::Step step) {
    return std::make_unique<Thread>(*this, std::move(step));
}

}  // namespace moe::test
