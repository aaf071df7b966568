// What the environments of all systems share, and what that needs of each.
#pragma once

#include <mutex>

#include "platform/platform.h"

namespace moe {

class SystemBase : public Environment {
public:
    uint64_t date_ns() override;
    uint64_t random_seed() override;
    std::unique_ptr<Signal> make_signal() override;
    std::unique_ptr<Worker> start_worker(const char* name, Worker::Step step) override;
    void keep_forever(std::shared_ptr<void> object) override;

private:
    std::mutex mutex_;
    std::vector<std::shared_ptr<void>> kept_;
};

std::unique_ptr<ReadQueue> open_thread_queue(int depth, ReadQueue::Completion completion);

// Each system's folder defines these.

// Blocks. Returns what a ReadQueue::Completion gets.
int64_t read_now(const Request& request);
// Names the calling thread, which mostly sleeps, and lets it get a core at once from ggml's spinning workers.
void become_background_thread(const char* name);

}  // namespace moe
