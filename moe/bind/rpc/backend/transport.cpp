// Upstream's RPC transport, and a way to its socket.
#include "bind/rpc/backend/transport.h"

#include "cluster/wire.h"

#include <transport.cpp>

moe::NativeSocket moe::rpc::native_socket(const socket_t& socket) {
    return socket.pimpl->fd;
}
