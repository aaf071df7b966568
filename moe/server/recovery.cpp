#include "server/recovery.h"

#include <thread>

#include "include/server_calls.h"

namespace moe {
namespace {

int failures = 0;
std::string last_failure;

}  // namespace

bool may_lose_workers() {
    return ggml_backend_dev_by_name("RPC0");
}

bool has_lost_worker() {
    return !lost_worker().empty();
}

WakeFailure::WakeFailure() : std::runtime_error("The model cannot be loaded again: " + last_worker_failure()) {}

void note_failure(const WakeFailure& failure) {
    ++failures;
    last_failure = failure.what();
}

// It looks once a second, when no request is left.
void await_sleep(std::unique_lock<std::mutex>& lock, const bool& sleeping) {
    for (int step = 0; step < 200 && !sleeping && has_lost_worker(); ++step) {
        lock.unlock();
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
        lock.lock();
    }
}

void await_waking(std::unique_lock<std::mutex>& lock, std::condition_variable& changed, const bool& sleeping) {
    changed.wait(lock, [&, before = failures] { return !sleeping || failures != before; });
    if (sleeping) throw std::runtime_error(last_failure);
}

}  // namespace moe
