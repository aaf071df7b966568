#include "tests/virtual_machine.h"

#include <cstring>
#include <utility>

namespace moe::test {
namespace {

using Inode = VirtualMachine::Inode;

std::string drive_of(const std::string& path) {
    return path.substr(0, path.find('/', 1));
}

}  // namespace

class VirtualMachine::Opened final : public File {
public:
    Opened(VirtualMachine& machine, const std::string& path, bool sealed)
        : inode(machine.inodes_.at(path)), machine_(machine), sealed_(sealed) {
        facts_ = {path,          inode->content.size(), inode->modified_ns, hash(drive_of(path)),
                  inode->number, machine.alignment_};
    }

    bool unchanged() const override { return sealed_ || inode->modified_ns == facts_.modified_ns; }
    bool direct(uint64_t, uint64_t) const override { return direct_; }
    void give_up_direct() const override { direct_ = false; }
    void drop_from_page_cache(uint64_t, uint64_t) const override {}
    std::string lasting_name() const override { return path(); }

    // As a filesystem that compresses has them.
    std::vector<Hole> holes() const override {
        std::vector<Hole> found;
        for (uint64_t at = 0; at < size(); at += alignment()) {
            const std::string_view block = std::string_view(inode->content).substr(at, alignment());
            if (block.find_first_not_of('\0') != block.npos) continue;
            if (found.empty() || found.back().end != at) found.push_back({at, at});
            found.back().end += block.size();
        }
        return found;
    }

    std::string read(uint64_t offset, uint64_t bytes) const override {
        do machine_.use_drive(inode->faults->stall ? 100 * kMillisecond : 0);
        while (inode->faults->stall);
        if (machine_.happens(inode->faults->fail)) throw Error("cannot read " + path() + ": " + describe_errno(EIO));
        return inode->content.substr(std::min<uint64_t>(offset, inode->content.size()), bytes);
    }

    const std::shared_ptr<Inode> inode;

private:
    VirtualMachine& machine_;
    const bool sealed_;
    mutable bool direct_ = true;
};

class VirtualMachine::Written final : public Output {
public:
    Written(VirtualMachine& machine, std::shared_ptr<Inode> inode) : machine_(machine), inode_(std::move(inode)) {}

    void append(std::string_view bytes) override {
        const bool fails = machine_.happens(inode_->faults->fail_write);
        inode_->content += bytes.substr(0, fails ? bytes.size() / 2 : bytes.size());
        inode_->modified_ns = std::max(inode_->modified_ns + 1, machine_.date_ns());
        if (fails) throw Error("cannot write: " + describe_errno(ENOSPC));
    }
    void sync() override {}
    void write_out() override {
        machine_.use_drive(inode_->faults->write_ns);
        while (inode_->faults->stall_writes) machine_.use_drive(100 * kMillisecond);
    }

private:
    VirtualMachine& machine_;
    const std::shared_ptr<Inode> inode_;
};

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
            if (--room_ < 0 || !is_aligned(**each)) abort();
            ++machine_.in_flight_;
            machine_.offsets.push_back((*each)->offset);
            const Faults& faults = *inode_of(**each).faults;
            free_at_ =
                std::max(free_at_, machine_.now_ + 50 * kMicrosecond) + uint64_t((*each)->bytes / faults.gb_per_s);
            answer_at(free_at_ + (happens(faults.delay) ? machine_.draw(faults.longest_delay_ns) : 0), **each,
                      ++submitted_);
        }
    }

    const char* engine() const override { return "virtual"; }

private:
    static const Inode& inode_of(const Request& request) { return *static_cast<const Opened*>(request.file)->inode; }
    bool happens(int chance) { return machine_.happens(chance); }

    bool is_aligned(const Request& request) const {
        const uint64_t all = request.offset | request.bytes | reinterpret_cast<uintptr_t>(request.into);
        return !request.direct || all % machine_.alignment_ == 0;
    }

    void answer_at(uint64_t time, Request& request, uint64_t number) {
        machine_.schedule(time, [this, &request, number] {
            if (inode_of(request).faults->stall) return answer_at(machine_.now_ + 100 * kMillisecond, request, number);
            machine_.overtaken += number < (newest_answered_ = std::max(newest_answered_, number));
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
        if (request.direct && faults.refuse_direct) return -EINVAL;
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
    uint64_t free_at_ = 0, submitted_ = 0, newest_answered_ = 0;
};

class VirtualMachine::Sleeper final : public Signal {
public:
    explicit Sleeper(VirtualMachine& machine) : machine_(machine) {}

    void notify() override {
        for (const auto& ring : std::exchange(alarms_, {})) machine_.schedule(machine_.now_, ring);
    }

    bool wait(const std::function<bool()>& holds, uint64_t timeout_ns, uint64_t spin_ns) override {
        const uint64_t start = machine_.now_;
        for (const uint64_t deadline = start + timeout_ns; !holds();) {
            if (Fiber* fiber = machine_.running_; fiber && machine_.now_ < deadline) {
                alarms_.push_back(machine_.alarm(deadline));
                fiber->suspend();
            } else if (fiber || !machine_.run_one(deadline)) {
                return false;
            }
        }
        const bool kept_core = machine_.now_ - start <= (spin_ns > kShortSpinNs ? 0 : spin_ns);
        if (machine_.busy_slice_ns && !machine_.running_ && !kept_core) machine_.pass(machine_.busy_slice_ns);
        return true;
    }

private:
    VirtualMachine& machine_;
    std::vector<std::function<void()>> alarms_;
};

// It takes a while to wake, which is how its steps come to fall between any two of the batch's.
class VirtualMachine::Thread final : public Worker {
public:
    Thread(VirtualMachine& machine, Step step) : machine_(machine), step_(std::move(step)) {
        if (machine.workers_block) fiber_.emplace([this] { run(); });
        wake();
    }
    ~Thread() override {
        ending_ = true;
        while (fiber_ && running_) machine_.pass(kMillisecond);
    }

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
            if (!ending_) fiber_ ? machine_.resume(*fiber_) : run();
        });
    }

    void run() {
        running_ = true;
        const uint64_t pause = step_();
        running_ = false;
        if (std::exchange(woken_, false)) return wake();
        if (pause != kUntilWoken) run_within(1 + pause);
    }

    VirtualMachine& machine_;
    const Step step_;
    const std::shared_ptr<uint64_t> due_ = std::make_shared<uint64_t>(UINT64_MAX);
    bool running_ = false, woken_ = false, ending_ = false;
    std::optional<Fiber> fiber_;
};

VirtualMachine::~VirtualMachine() {
    for (const auto& entry : faults_) entry.second->stall = entry.second->stall_writes = false;
    while (in_flight_ > 0 || !kept_.empty()) {
        while (in_flight_ > 0) run_one(UINT64_MAX);
        std::exchange(kept_, {});
    }
}

bool VirtualMachine::run_one(uint64_t until) {
    const bool due = !events_.empty() && events_.begin()->first <= until;
    now_ = std::max(now_, due ? events_.begin()->first : until);
    if (due) events_.extract(events_.begin()).mapped()();
    return due;
}

void VirtualMachine::resume(Fiber& fiber) {
    running_ = &fiber;
    fiber.resume();
    running_ = nullptr;
}

std::function<void()> VirtualMachine::alarm(uint64_t ns) {
    const auto ring = [this, sleeper = std::make_shared<Fiber*>(running_)] {
        if (*sleeper) resume(*std::exchange(*sleeper, nullptr));
    };
    schedule(ns, ring);
    return ring;
}

void VirtualMachine::sleep_until(uint64_t ns) {
    if (running_) {
        alarm(ns);
        return running_->suspend();
    }
    while (run_one(ns)) {
    }
}

void VirtualMachine::use_drive(uint64_t ns) {
    drive_calls_by_test += !running_;
    if (running_ && (ns || happens(10))) pass(ns + draw(100 * kMicrosecond));
}

Faults& VirtualMachine::faults(const std::string& drive) {
    return *faults_.try_emplace(drive, std::make_shared<Faults>()).first->second;
}

std::optional<FileStatus> VirtualMachine::status(const std::string& path) {
    use_drive();
    if (const auto found = inodes_.find(path); found != inodes_.end())
        return FileStatus{true, false, found->second->content.size(), found->second->modified_ns};
    const std::string folder = path + "/";
    const auto next = inodes_.lower_bound(folder);
    if (path.empty() || next == inodes_.end() || next->first.rfind(folder, 0) != 0) return {};
    return FileStatus{false, true};
}

std::vector<std::string> VirtualMachine::list(const std::string& folder) {
    use_drive();
    if (happens(faults(drive_of(folder)).refuse_open))
        throw Error("cannot list " + folder + ": " + describe_errno(EMFILE));
    std::vector<std::string> names;
    const size_t start = folder.size() + 1;
    for (auto each = inodes_.lower_bound(folder + "/");
         each != inodes_.end() && each->first.rfind(folder + "/", 0) == 0; ++each) {
        const std::string name = each->first.substr(start, each->first.find('/', start) - start);
        if (names.empty() || names.back() != name) names.push_back(name);
    }
    return names;
}

SharedFile VirtualMachine::open(const std::string& path, bool sealed) {
    use_drive();
    if (!inodes_.count(path)) throw Missing("cannot open " + path + ": " + describe_errno(ENOENT));
    if (happens(inodes_[path]->faults->refuse_open)) throw Error("cannot open " + path + ": " + describe_errno(EMFILE));
    return std::make_shared<Opened>(*this, path, sealed);
}

std::unique_ptr<Output> VirtualMachine::create_private(const std::string& path) {
    use_drive();
    if (happens(faults(drive_of(path)).refuse_open))
        throw Error("cannot write " + path + ": " + describe_errno(EMFILE));
    return create(path, 0);
}

bool VirtualMachine::set_modified(const std::string& path, uint64_t date_ns) {
    use_drive();
    if (inodes_.count(path)) inodes_[path]->modified_ns = date_ns;
    return inodes_.count(path);
}

void VirtualMachine::remove(const std::string& path) {
    use_drive();
    inodes_.erase(path);
}

std::unique_ptr<Output> VirtualMachine::create(const std::string& path, uint64_t kept) {
    faults(drive_of(path));
    std::shared_ptr<Inode>& inode = inodes_[path];
    if (!inode) inode = std::make_shared<Inode>(Inode{"", hash(path), 0, faults_[drive_of(path)]});
    inode->content.resize(kept);
    return std::make_unique<Written>(*this, inode);
}

void VirtualMachine::rename(const std::string& from, const std::string& to) {
    use_drive();
    if (!inodes_.count(from)) throw Missing("cannot write " + to + ": " + describe_errno(ENOENT));
    inodes_[to] = inodes_.extract(from).mapped();
}

std::unique_ptr<ReadQueue> VirtualMachine::open_queue(const ReadQueue::Options& options,
                                                      ReadQueue::Completion completion) {
    return std::make_unique<Queue>(*this, options.depth, std::move(completion));
}

std::unique_ptr<Signal> VirtualMachine::make_signal() {
    return std::make_unique<Sleeper>(*this);
}

std::unique_ptr<Worker> VirtualMachine::start_worker(const char* name, Worker::Step step) {
    return std::make_unique<Thread>(*this, [&count = in_a_step_[name], step = std::move(step)] {
        ++count;
        const uint64_t pause = step();
        --count;
        return pause;
    });
}

}  // namespace moe::test
