// What the reader has learnt of one drive's speed.
#pragma once

#include <algorithm>
#include <utility>

#include "engine/base/numbers.h"

namespace moe {

class DriveMeter {
public:
    void issued(uint64_t now, uint64_t bytes) {
        if (in_flight_ == 0) heard_at_ = now;
        in_flight_ += bytes;
    }

    void completed(uint64_t now, uint64_t bytes, uint64_t issued_at) {
        in_flight_ -= bytes;
        bytes_ = bytes_ * kFading + bytes;
        busy_ns_ = busy_ns_ * kFading + (now - std::exchange(heard_at_, now));
        quickest_ns_ = std::min(quickest_ns_ + quickest_ns_ / 1024, double(now - issued_at + 1));
    }

    uint64_t in_flight() const { return in_flight_; }
    // The time since the drive last answered, or since it was given work after a rest.
    uint64_t silence(uint64_t now) const { return minus(now, heard_at_); }
    double time_for(uint64_t bytes) const { return bytes * busy_ns_ / bytes_; }
    double bytes_in(double ns) const { return ns * bytes_ / (busy_ns_ + 1); }
    // The least in flight that keeps the drive busy. More would only hold up a read that is urgent.
    bool is_fed() const { return in_flight_ > bytes_in(quickest_ns_ + kRefillNs); }

private:
    static constexpr double kFading = 0.98;
    static constexpr double kRefillNs = 300 * kMicrosecond;  // for a thread to wake and ask for more

    uint64_t in_flight_ = 0, heard_at_ = 0;
    double bytes_ = 256 * KiB, busy_ns_ = 100 * kMicrosecond, quickest_ns_ = kMillisecond;
};

}  // namespace moe
