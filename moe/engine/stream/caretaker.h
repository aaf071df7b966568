// The streamer's background work: faulting slots in, refilling the saved hot set, filling the RAM tier and writing back
// to it, and saving the next hot set.
#pragma once

#include "engine/cache/cache.h"

namespace moe {

class Caretaker {
public:
    Caretaker(Environment& environment, const Index& index, bool warm, Cache& cache, Log log);
    ~Caretaker() { stop(); }

    // Nothing is read before this.
    void allow_reads(uint64_t delay_ns);
    void after_batch();
    void write_back() { writer_->wake(); }
    // Ends the background work, and saves the hot set if it has changed.
    void stop();

private:
    uint64_t step();
    bool prepare_some();
    bool read_some();
    uint64_t write_some();
    void save();

    Environment& environment_;
    const Index& index_;
    Cache& cache_;
    const Log log_;
    std::string path_;  // empty: no hot set

    HotSet to_refill_;  // hottest last
    uint64_t saved_at_;
    std::atomic<bool> changed_{false};
    std::atomic<uint64_t> reads_from_{UINT64_MAX};
    std::unique_ptr<Worker> worker_, writer_;
};

}  // namespace moe
