// io_uring. Whoever wants a read submits it, so a miss waits for no thread to wake; one thread reaps.
// Buffers are not registered: that would count against the memlock limit.
#include <liburing.h>

#include <atomic>
#include <thread>

#include "core/drive.h"

namespace moe {
namespace {

class UringDrive final : public Drive {
public:
    UringDrive(int depth, Completion completion) : completion_(std::move(completion)) {
        const int result = io_uring_queue_init(depth + 1, &ring_, 0);
        if (result < 0) throw Error("io_uring is not available (" + describe_errno(-result) + ")");
        // Kernels before 5.6 cannot read, and a sandbox may allow setting a ring up but not entering it.
        io_uring_prep_nop(io_uring_get_sqe(&ring_));
        if (!(ring_.features & IORING_FEAT_RW_CUR_POS) || io_uring_submit_and_wait(&ring_, 1) != 1) {
            io_uring_queue_exit(&ring_);
            throw Error("io_uring is too old or restricted here");
        }
        io_uring_cq_advance(&ring_, 1);
        reaper_ = std::thread([this] { reap(); });
    }

    ~UringDrive() override {
        io_uring_sqe* stop = io_uring_get_sqe(&ring_);
        io_uring_prep_nop(stop);
        io_uring_sqe_set_data(stop, nullptr);
        flush();
        reaper_.join();
        io_uring_queue_exit(&ring_);
    }

    void submit(Request* const* requests, size_t count) override {
        for (size_t i = 0; i < count; ++i) {
            io_uring_sqe* entry = io_uring_get_sqe(&ring_);
            io_uring_prep_read(entry, requests[i]->fd, requests[i]->into, requests[i]->bytes, requests[i]->offset);
            io_uring_sqe_set_data(entry, requests[i]);
        }
        submissions_.fetch_add(1, std::memory_order_release);
        flush();
    }

    const char* name() const override { return "uring"; }

private:
    // The kernel may take only some entries, or none while it is short of memory.
    void flush() {
        while (io_uring_submit(&ring_), io_uring_sq_ready(&ring_) > 0) std::this_thread::yield();
    }

    void reap() {
        prefer_quick_wakeups();
        for (;;) {
            io_uring_cqe* entry = nullptr;
            if (io_uring_wait_cqe(&ring_, &entry) < 0) continue;
            submissions_.load(std::memory_order_acquire);
            auto* request = static_cast<Request*>(io_uring_cqe_get_data(entry));
            const int result = entry->res;
            io_uring_cqe_seen(&ring_, entry);
            if (!request) return;
            completion_(*request, result);
        }
    }

    const Completion completion_;
    io_uring ring_;
    std::atomic<uint64_t> submissions_{0};  // orders a request before its completion in the language's terms
    std::thread reaper_;
};

}  // namespace

std::unique_ptr<Drive> open_uring_drive(int depth, Completion completion) {
    return std::make_unique<UringDrive>(depth, std::move(completion));
}

}  // namespace moe
