#include "platform/system.h"

#include <atomic>
#include <condition_variable>
#include <random>
#include <thread>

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
        while (Clock::now() - start < nanoseconds(spin_ns)) {
            if (holds()) return true;
            if (spin_ns > kShortSpinNs) std::this_thread::yield();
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

uint64_t SystemBase::date_ns() {
    return nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count();
}

uint64_t SystemBase::random_seed() {
    std::random_device source;
    return uint64_t(source()) << 32 | source();
}

std::unique_ptr<Signal> SystemBase::make_signal() {
    return std::make_unique<SystemSignal>();
}

std::unique_ptr<Worker> SystemBase::start_worker(const char* name, Worker::Step step) {
    return std::make_unique<SystemWorker>(name, std::move(step));
}

void SystemBase::keep_forever(std::shared_ptr<void> object) {
    const std::lock_guard lock(mutex_);
    kept_.push_back(std::move(object));
}

}  // namespace moe
