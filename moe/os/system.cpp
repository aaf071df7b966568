#include "os/system.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <filesystem>
#include <mutex>
#include <thread>

#include "os/cores.h"

namespace moe {
namespace {

namespace fs = std::filesystem;
using std::chrono::nanoseconds;
using Clock = std::chrono::steady_clock;

[[noreturn]] void cannot_write(const std::string& path) {
    throw Error("cannot write " + path + ": " + describe_errno(errno));
}

class SystemOutput final : public Output {
public:
    SystemOutput(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {
        if (descriptor_ < 0) cannot_write(path_);
    }
    ~SystemOutput() override { close(descriptor_); }

    void append(std::string_view bytes) override {
        while (!bytes.empty()) {
            const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
            if (written < 0 && errno != EINTR) cannot_write(path_);
            bytes.remove_prefix(std::max<ssize_t>(written, 0));
        }
    }

    void sync() override {
        if (fsync(descriptor_) != 0) cannot_write(path_);
        posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    }

private:
    const std::string path_;
    const int descriptor_;
};

class SystemSignal final : public Signal {
public:
    void notify() override {
        if (sleepers_ == 0) return;
        const std::lock_guard lock(mutex_);
        wake_.notify_all();
    }

    bool wait(const std::function<bool()>& holds, uint64_t timeout_ns, uint64_t spin_ns) override {
        const auto start = Clock::now();
        for (; Clock::now() - start < nanoseconds(spin_ns); std::this_thread::yield()) {
            if (holds()) return true;
        }
        std::unique_lock lock(mutex_);
        ++sleepers_;
        const bool held = wake_.wait_until(lock, start + nanoseconds(timeout_ns), holds);
        --sleepers_;
        return held;
    }

private:
    std::atomic<int> sleepers_{0};
    std::mutex mutex_;
    std::condition_variable wake_;
};

class SystemWorker final : public Worker {
public:
    SystemWorker(const char* name, Step step) : thread_([this, name, step] { run(name, step); }) {}

    ~SystemWorker() override {
        stopping_ = true;
        wake();
        thread_.join();
    }

    void wake() override {
        woken_ = true;
        signal_.notify();
    }

private:
    void run(const char* name, const Step& step) {
        become_background_thread(name);
        for (; !stopping_; woken_ = false) {  // a wake that this loses came before the step that follows
            signal_.wait([this] { return woken_ || stopping_; }, std::min(step(), 3600 * kSecond), 0);
        }
    }

    std::atomic<bool> woken_{false}, stopping_{false};
    SystemSignal signal_;
    std::thread thread_;
};

class System final : public Environment {
public:
    bool exists(const std::string& path) override { return access(path.c_str(), F_OK) == 0; }
    SharedFile open(const std::string& path) override { return open_system_file(path); }

    std::unique_ptr<Output> create(const std::string& path, uint64_t kept) override {
        if (kept && truncate(path.c_str(), kept) != 0) cannot_write(path);
        const int flags = O_WRONLY | O_CLOEXEC | O_CREAT | (kept ? O_APPEND : O_TRUNC);
        return std::make_unique<SystemOutput>(path, ::open(path.c_str(), flags, 0666));
    }

    void replace(const std::string& path, std::string_view content) override {
        std::error_code ignored;
        fs::create_directories(fs::path(path).parent_path(), ignored);
        std::string draft = path + ".XXXXXX";
        SystemOutput output(path, mkostemp(draft.data(), O_CLOEXEC));
        try {
            output.append(content);
            output.sync();
            rename(draft, path);
        } catch (const Error&) {
            unlink(draft.c_str());
            throw;
        }
    }

    void rename(const std::string& from, const std::string& to) override {
        if (::rename(from.c_str(), to.c_str()) != 0) cannot_write(to);
    }

    void remove(const std::string& path) override { unlink(path.c_str()); }

    std::string cache_folder() override {
        const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
        if (cache && *cache) return fs::path(cache) / "pymoe";
        return home && *home ? fs::path(home) / ".cache/pymoe" : "";
    }

    std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options,
                                          ReadQueue::Completion completion) override {
        try {
            if (options.engine != Engine::Threads) return open_uring_queue(options, completion);
        } catch (const Error& error) {
            options.log(std::string(error.what()) + "; reading with threads instead");
        }
        return open_thread_queue(options.depth, completion);
    }

    uint64_t now_ns() override { return nanoseconds(Clock::now().time_since_epoch()).count(); }
    void sleep_until(uint64_t ns) override { std::this_thread::sleep_until(Clock::time_point(nanoseconds(ns))); }

    HostMemory memory() override { return read_host_memory(); }
    int cores() override { return usable_cores(); }

    std::unique_ptr<Signal> make_signal() override { return std::make_unique<SystemSignal>(); }

    std::unique_ptr<Worker> start_worker(const char* name, Worker::Step step) override {
        return std::make_unique<SystemWorker>(name, std::move(step));
    }

    void keep_forever(std::shared_ptr<void> object) override {
        const std::lock_guard lock(mutex_);
        kept_.push_back(std::move(object));
    }

private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace

Environment& system_environment() {
    static Environment* const system = new System;
    return *system;
}

void become_background_thread(const char* name) {
    pthread_setname_np(pthread_self(), name);
    prctl(PR_SET_TIMERSLACK, 1);
    // Since Linux 6.12 a thread with a shorter time slice preempts on waking. Older kernels ignore it.
    struct {
        uint32_t size, policy;
        uint64_t flags;
        int32_t nice;
        uint32_t priority;
        uint64_t slice_ns, deadline, period;
    } attributes = {sizeof attributes, SCHED_OTHER, 0, getpriority(PRIO_PROCESS, 0), 0, 100'000, 0, 0};
    if (sched_getscheduler(0) == SCHED_OTHER) syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace moe
