// io_uring. Whoever wants a read submits it, so a miss waits for no thread to wake. Reapers take turns to wait for
// the next completion, and handle theirs side by side.
// Buffers are not registered: that would count against the memlock limit.
#include <liburing.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <atomic>
#include <mutex>
#include <thread>

#include "platform/linux/system.h"

namespace moe {
namespace {

constexpr int kMostRefusals = 100;  // a millisecond apart

class UringQueue final : public ReadQueue {
public:
    UringQueue(const Options& options, Completion completion) : options_(options), completion_(std::move(completion)) {
        const int result = io_uring_queue_init(options.depth, &ring_, 0);
        if (result < 0) throw Error("io_uring is not available (" + describe_errno(-result) + ")");
        // Kernels before 5.6 cannot read, and a sandbox may allow setting a ring up but not entering it.
        io_uring_prep_nop(io_uring_get_sqe(&ring_));
        if (!(ring_.features & IORING_FEAT_RW_CUR_POS) || io_uring_submit_and_wait(&ring_, 1) != 1 ||
            (stop_ = eventfd(0, EFD_CLOEXEC)) < 0) {
            io_uring_queue_exit(&ring_);
            throw Error("io_uring is too old or restricted here");
        }
        io_uring_cq_advance(&ring_, 1);
        for (int i = 0; i < options.completers; ++i) reapers_.emplace_back([this] { reap(); });
    }

    ~UringQueue() override {
        eventfd_write(stop_, 1);
        for (std::thread& reaper : reapers_) reaper.join();
        io_uring_queue_exit(&ring_);
        close(stop_);
    }

    void submit(Request* const* requests, size_t count) override {
        const size_t refused = broken_ ? count : submit_to_ring(requests, count);
        if (refused) threads_->submit(requests + count - refused, refused);
    }

    const char* engine() const override { return broken_ ? threads_->engine() : "uring"; }

private:
    // Returns how many of the last requests the kernel will not take. The ring is then never entered again, so their
    // entries stay where they are.
    size_t submit_to_ring(Request* const* requests, size_t count) {
        for (size_t i = 0; i < count; ++i) {
            const Request& request = *requests[i];
            io_uring_sqe* entry = io_uring_get_sqe(&ring_);
            io_uring_prep_read(entry, descriptor_of(request), request.into, request.bytes, request.offset);
            io_uring_sqe_set_data(entry, requests[i]);
        }
        submissions_.fetch_add(1, std::memory_order_release);
        int result = 0;
        // The kernel may take only some entries, or none while it is short of memory.
        for (int refusals = 0; refusals < kMostRefusals; refusals += result <= 0) {
            result = io_uring_submit(&ring_);
            if (io_uring_sq_ready(&ring_) == 0) return 0;
            if (result <= 0) usleep(1000);
        }
        options_.log("io_uring takes no more reads (" + describe_errno(-result) + "); reading with threads instead");
        threads_ = open_thread_queue(options_.depth, completion_);
        broken_ = true;
        return io_uring_sq_ready(&ring_);
    }

    void reap() {
        become_background_thread("moe-read");
        for (;;) {
            std::unique_lock held(reaping_);
            io_uring_cqe* entry = nullptr;
            while (io_uring_cq_ready(&ring_) == 0 || io_uring_peek_cqe(&ring_, &entry) != 0) {
                pollfd events[] = {{stop_, POLLIN, 0}, {ring_.ring_fd, POLLIN, 0}};
                if (poll(events, 2, -1) > 0 && events[0].revents) return;
            }
            submissions_.load(std::memory_order_acquire);
            auto* request = static_cast<Request*>(io_uring_cqe_get_data(entry));
            const int result = entry->res;
            io_uring_cqe_seen(&ring_, entry);
            held.unlock();
            completion_(*request, result);
        }
    }

    const Options options_;
    const Completion completion_;
    io_uring ring_;
    int stop_ = -1;
    std::atomic<uint64_t> submissions_{0};  // orders a request before its completion in the language's terms
    std::mutex reaping_;
    std::vector<std::thread> reapers_;
    std::atomic<bool> broken_{false};
    std::unique_ptr<ReadQueue> threads_;
};

}  // namespace

std::unique_ptr<ReadQueue> open_uring_queue(const ReadQueue::Options& options, ReadQueue::Completion completion) {
    return std::make_unique<UringQueue>(options, std::move(completion));
}

}  // namespace moe
