#pragma once

#include "platform/platform.h"

struct socket_t;

namespace moe::rpc {

NativeSocket native_socket(const socket_t& socket);

}  // namespace moe::rpc
