#include <pthread.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "platform/linux/system.h"

namespace moe {
namespace {

using std::chrono::nanoseconds;
using Clock = std::chrono::steady_clock;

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

}  // namespace

std::unique_ptr<Signal> make_system_signal() {
    return std::make_unique<SystemSignal>();
}

std::unique_ptr<Worker> start_system_worker(const char* name, Worker::Step step) {
    return std::make_unique<SystemWorker>(name, std::move(step));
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
