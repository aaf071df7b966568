// How pymoe.h's functions return text, and fail.
#pragma once

#include "engine/base/settings.h"

namespace moe {

inline std::string& last_error() {
    thread_local std::string cause;
    return cause;
}

template <class Producer>
const char* guarded(Producer produce) {
    thread_local std::string result;
    try {
        result = produce();
        return result.c_str();
    } catch (const std::exception& error) {
        last_error() = error.what();
        return nullptr;
    }
}

inline Settings streaming_settings(const char* const* variables) {
    Settings settings = parse_settings(variables_from(variables));
    if (!settings.slots) throw Error("ONEBIT_MOE_SLOTS is empty: use a count, a share, a size or auto");
    return settings;
}

}  // namespace moe
