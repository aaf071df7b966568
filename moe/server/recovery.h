// When a worker is lost, the server unloads the model as if to sleep. Each request then tries to load it again.
// All but the first are called under the lock of the server's queue.
#pragma once

#include <condition_variable>
#include <mutex>
#include <stdexcept>

namespace moe {

// Whether the server was given any RPC device.
bool may_lose_workers();
bool has_lost_worker();

struct WakeFailure : std::runtime_error {
    // With the last thing that went wrong with a worker.
    WakeFailure();
};
void note_failure(const WakeFailure& failure);

// Lets a server that has lost a worker fall asleep, so that this request does not meet the dead connection.
void await_sleep(std::unique_lock<std::mutex>& lock, const bool& sleeping);
// Throws if waking fails.
void await_waking(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, const bool& sleeping);

}  // namespace moe
