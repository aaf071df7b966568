// How the server's loop watches the threads that use the drive. It never uses the drive itself, and waits for them
// only while they get on.
#pragma once

#include <atomic>

#include "engine/os/environment.h"

namespace moe {

// Counts what any of them has finished.
class Progress {
public:
    explicit Progress(Environment& environment) : signal_(environment.make_signal()) {}

    uint64_t count() const { return count_; }
    void note() {
        ++count_;
        signal_->notify();
    }
    bool wait_past(uint64_t count, uint64_t timeout_ns) {
        return signal_->wait([&] { return count_ != count; }, timeout_ns, 0);
    }

private:
    std::atomic<uint64_t> count_{0};
    const std::unique_ptr<Signal> signal_;
};

// One thread's time with the drive.
class DriveWork {
public:
    DriveWork(Environment& environment, std::shared_ptr<Progress> progress)
        : environment_(environment), progress_(std::move(progress)) {}

    void begin() { since_ = environment_.now_ns(); }
    // Some of it is done.
    void note(bool goes_on = true) {
        const uint64_t now = environment_.now_ns();
        busy_ns_ += now - since_.exchange(goes_on ? now : 0);
        progress_->note();
    }
    void end() { note(false); }

    uint64_t stuck_ns() const {
        const uint64_t since = since_;
        return since ? minus(environment_.now_ns(), since) : 0;
    }
    uint64_t busy_ns() const { return busy_ns_; }

private:
    Environment& environment_;
    const std::shared_ptr<Progress> progress_;
    std::atomic<uint64_t> since_{0}, busy_ns_{0};
};

}  // namespace moe
