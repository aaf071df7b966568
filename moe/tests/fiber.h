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
            pass_turn(false);
        });
    }
    // `body` must not be under way.
    ~Fiber() {
        ending_ = true;
        resume();
        thread_.join();
    }

    void resume() {
        pass_turn(true);
        await(false);
    }
    void suspend() {
        pass_turn(false);
        await(true);
    }

private:
    void pass_turn(bool to_fiber) {
        const std::lock_guard lock(mutex_);
        fibers_turn_ = to_fiber;
        changed_.notify_one();
    }
    void await(bool fibers_turn) {
        std::unique_lock lock(mutex_);
        changed_.wait(lock, [&] { return fibers_turn_ == fibers_turn; });
    }

    std::mutex mutex_;
    std::condition_variable changed_;
    bool fibers_turn_ = false, ending_ = false;
    std::thread thread_;
};

}  // namespace moe::test
