// The streamer's background work: faulting slots in, refilling the saved hot set and saving the next.
#pragma once

#include <thread>

#include "core/cache.h"
#include "core/hot_set.h"

namespace moe {

class Caretaker {
public:
    // `turn` is held by whoever drives the cache.
    Caretaker(const Index& index, bool warm, Cache& cache, std::mutex& turn, Log log);
    ~Caretaker() { stop(); }

    // Nothing is read before this.
    void allow_refill(uint64_t delay_ns);
    // Call with `turn` held.
    void after_batch();
    // Ends the thread, and saves the hot set if it has changed.
    void stop();

private:
    void run();
    bool refill_some();
    void save();

    const Index& index_;
    Cache& cache_;
    std::mutex& turn_;
    const Log log_;
    std::string path_;  // empty: no hot set

    HotSet to_refill_;  // hottest last
    std::atomic<bool> refilling_{false}, changed_{false};
    std::atomic<uint64_t> refill_from_{UINT64_MAX};

    std::mutex mutex_;
    std::condition_variable wake_;
    bool stopping_ = false;
    std::thread thread_;
};

}  // namespace moe
