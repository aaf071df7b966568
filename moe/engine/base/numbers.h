// Units, and arithmetic on sizes.
#pragma once

#include <cstdint>

namespace moe {

constexpr uint64_t KiB = 1 << 10, MiB = 1 << 20, GiB = 1 << 30;
// Time is in nanoseconds throughout.
constexpr uint64_t kMicrosecond = 1'000, kMillisecond = 1'000'000, kSecond = 1'000'000'000;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}
constexpr uint64_t round_down(uint64_t value, uint64_t unit) {
    return value / unit * unit;
}
constexpr uint64_t minus(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

}  // namespace moe
