// Formatting and taking text apart.
#pragma once

#include <cinttypes>
#include <string>
#include <string_view>
#include <vector>

#include "engine/base/error.h"
#include "engine/base/numbers.h"

namespace moe {

[[gnu::format(gnu_printf, 1, 2)]] std::string format(const char* pattern, ...);
std::string format_size(uint64_t bytes);
std::string describe_errno(int error);
std::string lower(std::string_view text);
std::string_view trim(std::string_view text);
std::vector<std::string_view> split(std::string_view text, char separator);
uint64_t hash(std::string_view text);

}  // namespace moe
