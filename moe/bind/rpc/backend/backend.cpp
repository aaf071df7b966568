// Upstream's RPC backend, and what we add that needs its private types.
#include "bind/rpc/backend/hooks.h"
#include "bind/rpc/backend/transport.h"

#include <ggml-rpc.cpp>

#include "bind/rpc/backend/server.h"

// After the server, which it offers.
#include "bind/rpc/backend/client.h"
