// Errors, logging, time and formatting: what every other file needs.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

// For loops that gain from wide vectors. Sanitizers cannot run the resolver that picks a clone.
#if defined(__x86_64__) && !defined(__SANITIZE_THREAD__) && !defined(__clang__)
#define MOE_VECTORIZED __attribute__((target_clones("avx2", "default")))
#else
#define MOE_VECTORIZED
#endif

namespace moe {

// A cause that the user can act on. The message names it and, where there is one, the remedy.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Takes one line, from any thread.
using Log = std::function<void(const std::string&)>;

std::string format(const char* pattern, ...) __attribute__((format(printf, 1, 2)));
std::string format_size(uint64_t bytes);
std::string describe_errno(int error);
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);
uint64_t hash(std::string_view text);

constexpr uint64_t MiB = 1 << 20;
constexpr uint64_t GiB = 1 << 30;

constexpr uint64_t round_up(uint64_t value, uint64_t unit) {
    return (value + unit - 1) / unit * unit;
}
constexpr uint64_t minus(uint64_t a, uint64_t b) {
    return a > b ? a - b : 0;
}

inline uint64_t now_ns() {
    return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

}  // namespace moe
