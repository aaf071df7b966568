// One GPU's copy queue, which its banks share. Any thread may call it, and a call that fails throws an Error.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>

#include "engine/cache/store.h"
#include "include/copy_queue.h"

namespace moe {

class Transfers {
public:
    Transfers(ggml_backend_dev_t device, const ggml_copy_calls& calls, uint64_t pinnable, Log log)
        : device_(device), calls_(calls), log_(std::move(log)), pinnable_(pinnable) {}
    ~Transfers();

    ggml_backend_dev_t device() const { return device_; }
    // Call for each of the banks' tensors whenever it gets memory. Returns the host's view of it, unless it is staged.
    uint8_t* add(const ggml_tensor* tensor, bool force_staging);
    // Pinned, until that would take more than may be, or the driver refuses. Only pinned memory may be submitted.
    uint8_t* allocate(uint64_t bytes);
    // The same, but null where that would not be pinned.
    uint8_t* allocate_pinned(uint64_t bytes);
    void release(uint8_t* memory);
    bool is_pinned(const uint8_t* memory);

    // After whatever has been staged.
    Bus::Ticket submit(const std::vector<ggml_copy>& copies, bool to_device);
    void wait(Bus::Ticket ticket);
    void wait_for_own(Bus::Ticket ticket);
    bool has_landed(Bus::Ticket ticket) { return !calls_.has_landed || calls_.has_landed(queue_, ticket); }
    // Pins these where the back end can, for stage() to send from. Call it before any thread stages.
    void adopt(const std::vector<std::shared_ptr<Pages>>& sources);
    // From any memory. Unless that is adopted, it goes through pinned pieces that are sent a few at a time.
    void stage(const ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size);
    // Returns once all that was staged has landed.
    void flush();
    // The same, and all that was submitted.
    void settle();
    // Into any memory.
    void fetch(const ggml_tensor* tensor, uint64_t offset, uint8_t* data, size_t size);
    // Waits for all that was sent, and ignores a failure.
    void drain();

private:
    [[noreturn]] void give_up();
    uint8_t* pin(uint64_t bytes);
    void send_and_wait(const ggml_copy& copy);
    uint8_t* take_piece();
    void send_staged();
    Bus::Ticket send(const std::vector<ggml_copy>& copies, bool to_device);

    ggml_backend_dev_t const device_;
    const ggml_copy_calls& calls_;
    const Log log_;
    ggml_copy_queue* queue_ = nullptr;

    struct Allocation {
        uint64_t bytes;
        std::unique_ptr<Pages> pageable;
    };

    std::atomic<bool> broken_{false};
    std::mutex mutex_;
    uint64_t pinnable_;
    std::map<const uint8_t*, Allocation> allocations_;
    std::vector<std::shared_ptr<Pages>> adopted_;
    uint8_t* fetched_ = nullptr;
    bool stages_ = false;
    std::condition_variable staged_one_;
    std::deque<std::pair<uint8_t*, Bus::Ticket>> pieces_;  // each is free once its ticket is done
    std::vector<ggml_copy> staged_;
    Bus::Ticket last_staged_ = 0, last_ = 0;

    std::mutex joining_;
    std::vector<ggml_copy> joined_;  // from adopted memory, for the next round
    uint64_t rounds_begun_ = 0;
    std::atomic<uint64_t> rounds_sent_{0};
    std::atomic<Bus::Ticket> last_round_{0};
};

}  // namespace moe
