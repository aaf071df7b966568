// Included by ggml's RPC transport.
#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "include/rpc_calls.h"

namespace moe::rpc {

// 0 is for ever.
inline void wait_for_bytes(int socket, int seconds) {
    const timeval limit = {seconds, 0};
    setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit);
}

// The kernel then notices a cut link, even on an idle connection.
inline void watch_link(int socket, int seconds) {
    const int on = seconds > 0, one = 1, milliseconds = 1000 * seconds;
    setsockopt(socket, SOL_SOCKET, SO_KEEPALIVE, &on, sizeof on);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPIDLE, &one, sizeof one);
    setsockopt(socket, IPPROTO_TCP, TCP_KEEPINTVL, &one, sizeof one);
    setsockopt(socket, IPPROTO_TCP, TCP_USER_TIMEOUT, &milliseconds, sizeof milliseconds);
    wait_for_bytes(socket, seconds);
}

}  // namespace moe::rpc
