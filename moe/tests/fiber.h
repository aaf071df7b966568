// A thread that runs only while its owner waits for it, so that the two take turns in an order that can be replayed.
#pragma once

#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace moe::test {

class Fiber {
public:
    // It calls `body` again each time that it is resumed after that has returned.
    explicit Fiber(std::function<void()> body) {
        thread_ = std::thread([this, body = std::move(body)] {
            for (await(true); !ending_; suspend()) body();
            hand_over(false);
        });
    }
    // `body` must not be under way.
    ~Fiber() {
        ending_ = true;
        resume();
        thread_.join();
    }

    void resume() {
        hand_over(true);
        await(false);
    }
    void suspend() {
        hand_over(false);
        await(true);
    }

private:
    void hand_over(bool to_fiber) {
        const std::lock_guard lock(mutex_);
        fiber_runs_ = to_fiber;
        changed_.notify_one();
    }
    void await(bool fiber_runs) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return fiber_runs_ == fiber_runs; });
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    bool fiber_runs_ = false, ending_ = false;
    std::thread thread_;
};

}  // namespace moe::test
