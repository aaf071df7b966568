#pragma once

#include <exception>

#include "ggml-impl.h"

namespace moe {

// For include/copy_queue.h's calls, which return null, 0 or false on failure.
template <class Action>
auto or_nothing(Action action) -> decltype(action()) try {
    return action();
} catch (const std::exception& error) {
    GGML_LOG_ERROR("moe-stream: copying experts: %s\n", error.what());
    return {};
}

}  // namespace moe
