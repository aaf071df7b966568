// The drive's twin: it serves the same files, but reorders, delays, cuts and fails reads by a seed.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <mutex>
#include <random>
#include <thread>

#include "core/drive.h"

namespace moe::test {

// Chances in percent, which a test may change while the drive runs.
struct Faults {
    std::atomic<int> delay{0}, cut{0}, interrupt{0}, fail{0};
    std::atomic<bool> refuse_direct{false}, stall{false};
    std::atomic<int> most_in_flight{0};
    std::mutex mutex;
    std::vector<uint64_t> offsets;  // as submitted
};

class FakeDrive final : public Drive {
public:
    FakeDrive(Faults& faults, uint32_t seed, Completion completion)
        : faults_(faults), random_(seed), completion_(std::move(completion)) {
        for (std::thread& worker : workers_) worker = std::thread([this] { work(); });
    }

    ~FakeDrive() override {
        std::unique_lock lock(mutex_);
        stopping_ = true;
        lock.unlock();
        wake_.notify_all();
        for (std::thread& worker : workers_) worker.join();
    }

    void submit(Request* const* requests, size_t count) override {
        const std::scoped_lock lock(mutex_, faults_.mutex);
        for (size_t i = 0; i < count; ++i) faults_.offsets.push_back(requests[i]->offset);
        pending_.insert(pending_.end(), requests, requests + count);
        faults_.most_in_flight = std::max<int>(faults_.most_in_flight, pending_.size());
        wake_.notify_all();
    }

    const char* name() const override { return "fake"; }

private:
    void work() {
        for (std::unique_lock lock(mutex_);; lock.lock()) {
            wake_.wait(lock, [&] { return stopping_ || !pending_.empty(); });
            if (pending_.empty()) return;
            if (faults_.stall) {
                lock.unlock();
                std::this_thread::sleep_for(std::chrono::milliseconds(1));
                continue;
            }
            std::swap(pending_[random_() % pending_.size()], pending_.back());
            Request& request = *pending_.back();
            pending_.pop_back();
            std::minstd_rand dice(random_());
            lock.unlock();
            completion_(request, serve(request, dice));
        }
    }

    int64_t serve(const Request& request, std::minstd_rand& dice) {
        const auto happens = [&](int chance) { return int(dice() % 100) < chance; };
        const bool direct = fcntl(request.fd, F_GETFL) & O_DIRECT;
        const bool aligned = (request.offset | request.bytes | reinterpret_cast<uintptr_t>(request.into)) % 4096 == 0;
        if (direct && (faults_.refuse_direct || !aligned)) return -EINVAL;
        if (happens(faults_.delay)) std::this_thread::sleep_for(std::chrono::microseconds(dice() % 300));
        if (happens(faults_.interrupt)) return -EINTR;
        if (happens(faults_.fail)) {
            memset(request.into, 0xEE, request.bytes);  // a failed read may leave anything behind
            return -EIO;
        }
        const ssize_t got = pread(request.fd, request.into, request.bytes, request.offset);
        if (got < 2 || !happens(faults_.cut)) return got;
        const ssize_t kept = 1 + dice() % (got - 1);
        memset(request.into + kept, 0xEE, got - kept);
        return kept;
    }

    Faults& faults_;
    std::mt19937 random_;
    const Completion completion_;
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<Request*> pending_;
    bool stopping_ = false;
    std::thread workers_[2];
};

inline DriveFactory fake_drive(Faults& faults, uint32_t seed = 0) {
    return [&faults, seed](int, Completion completion) {
        return std::make_unique<FakeDrive>(faults, seed, std::move(completion));
    };
}

}  // namespace moe::test
