// A lock that may be held while a connection blocks. It waits through the environment, so the simulation can run it.
#pragma once

#include <atomic>

#include "engine/os/environment.h"

namespace moe {

class BlockingLock {
public:
    explicit BlockingLock(Environment& environment) : freed_(environment.make_signal()) {}

    bool try_lock() { return !taken_.exchange(true); }
    void lock() {
        while (!try_lock()) freed_->wait([this] { return !taken_; }, kSecond, 0);
    }
    void unlock() {
        taken_ = false;
        freed_->notify();
    }

private:
    std::atomic<bool> taken_{false};
    const std::unique_ptr<Signal> freed_;
};

}  // namespace moe
