// One blocking read per thread.
#include <condition_variable>
#include <mutex>
#include <thread>

#include "platform/system.h"

namespace moe {
namespace {

class ThreadQueue final : public ReadQueue {
public:
    ThreadQueue(int depth, Completion completion) : completion_(std::move(completion)), ring_(depth) {
        for (int i = 0; i < depth; ++i) workers_.emplace_back([this] { work(); });
    }

    ~ThreadQueue() override {
        {
            const std::lock_guard lock(mutex_);
            stopping_ = true;
        }
        wake_.notify_all();
        for (std::thread& worker : workers_) worker.join();
    }

    void submit(Request* const* requests, size_t count) override {
        {
            const std::lock_guard lock(mutex_);
            for (size_t i = 0; i < count; ++i) ring_[added_++ % ring_.size()] = requests[i];
        }
        wake(count);
    }

    const char* engine() const override { return "threads"; }

private:
    // Each woken thread wakes more, because waking is slow and the caller may be a token's own thread.
    void wake(size_t waiting) {
        for (size_t i = 0; i < std::min<size_t>(waiting, 2); ++i) wake_.notify_one();
    }

    void work() {
        become_background_thread("moe-read");
        for (;;) {
            std::unique_lock lock(mutex_);
            wake_.wait(lock, [&] { return stopping_ || taken_ < added_; });
            if (taken_ == added_) return;
            Request& request = *ring_[taken_++ % ring_.size()];
            const size_t waiting = added_ - taken_;
            lock.unlock();
            wake(waiting);
            completion_(request, read_now(request));
        }
    }

    const Completion completion_;
    std::mutex mutex_;
    std::condition_variable wake_;
    std::vector<Request*> ring_;
    uint64_t added_ = 0, taken_ = 0;
    bool stopping_ = false;
    std::vector<std::thread> workers_;
};

}  // namespace

std::unique_ptr<ReadQueue> open_thread_queue(int depth, ReadQueue::Completion completion) {
    return std::make_unique<ThreadQueue>(depth, std::move(completion));
}

}  // namespace moe
