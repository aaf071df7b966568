// What the patched ggml-rpc.cpp calls. client.h defines these.
#pragma once

#include <mutex>

#include "bind/rpc/calls.h"
#include "cluster/link.h"

class rpc_dispatcher;

namespace moe::rpc {

// Kept with each of upstream's connections.
struct Peer {
    std::once_flag looked_at;
    std::unique_ptr<Link> link;  // null for a stock server
    std::atomic<bool> taken{false};
};

// False unless it is a worker's.
static bool exchange(rpc_dispatcher& dispatcher, const void* message);
static void* find_calls(const char* name);

// Their parameters are addresses in this process.
inline bool is_custom(const ggml_tensor* node) {
    return node->op == GGML_OP_CUSTOM || (node->op >= GGML_OP_MAP_CUSTOM1 && node->op <= GGML_OP_MAP_CUSTOM3);
}

}  // namespace moe::rpc
