// Makes a fast medium answer like an NVMe drive, for benchmarks (ONEBIT_MOE_PACE).
#pragma once

#include <algorithm>

#include "engine/os/environment.h"

namespace moe {

// Reads wait out a latency side by side, and then share one pipe. Idle time is not banked.
class Pace {
public:
    static constexpr uint64_t kLatencyNs = 90 * kMicrosecond;

    explicit Pace(double gb_per_s) : bytes_per_ns_(gb_per_s) {}
    // When a read that is asked for now is done.
    uint64_t book(uint64_t now_ns, uint64_t bytes) {
        return free_at_ = std::max(free_at_, now_ns + kLatencyNs) + uint64_t(bytes / bytes_per_ns_);
    }

private:
    const double bytes_per_ns_;
    uint64_t free_at_ = 0;
};

// The environment's own queue, under either engine, with each completion held back until it is due.
std::unique_ptr<ReadQueue> open_paced_queue(Environment& environment, double gb_per_s, ReadQueue::Options options,
                                            ReadQueue::Completion completion);

}  // namespace moe
