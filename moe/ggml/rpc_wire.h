// Our additions to ggml's RPC protocol, and the calls that ggml-rpc.cpp makes. rpc_client.h and rpc_session.h, which
// that file includes at its end, define them.
#pragma once

#include <utility>

#include "ggml/rpc_socket.h"

class rpc_server;

namespace moe::rpc {

constexpr uint8_t kWorkerFlag = 1 << 7;     // in the reply to HELLO
constexpr uint64_t kBeat = UINT64_MAX;      // in place of a reply's size: the worker is busy, and alive
constexpr uint64_t kLongestText = 1 << 24;  // of a message or its reply

constexpr auto kMessage = rpc_cmd(31);       // a MessageHead, and the text
constexpr auto kSetRuns = rpc_cmd(30);       // a SetHead, and Runs
constexpr auto kForgetGraphs = rpc_cmd(29);  // nothing
static_assert(RPC_CMD_COUNT <= kForgetGraphs);

#pragma pack(push, 1)
struct MessageHead {
    uint8_t wants_reply;
    rpc_tensor tensor;  // its id is 0 if there is none
};
// As upstream's SET_TENSOR begins.
struct SetHead {
    rpc_tensor tensor;
    uint8_t cached;
    uint64_t offset;
};
struct Run {
    uint64_t word;
    uint32_t count;
};
#pragma pack(pop)

static std::mutex sending;  // on a worker, so that no beat falls into a reply
static RpcHandler* handler;

// False unless it is a worker's.
static bool exchange(rpc_dispatcher& link, const void* message);
static bool admit(ggml_cgraph* graph, bool fresh);
static void* find_calls(const char* name);

// Their parameters are addresses in this process.
inline bool is_custom(const ggml_tensor* node) {
    return node->op == GGML_OP_CUSTOM || (node->op >= GGML_OP_MAP_CUSTOM1 && node->op <= GGML_OP_MAP_CUSTOM3);
}

class Session {
public:
    Session(rpc_server& server, socket_ptr socket);
    ~Session();

    // The next command that is upstream's to carry out.
    bool next(uint8_t& command);

private:
    void beat();
    void take_message(const std::vector<uint8_t>& input);
    void take_runs(const std::vector<uint8_t>& input);
    ggml_tensor* find_tensor(const rpc_tensor& described);

    rpc_server& server_;
    const socket_ptr socket_;
    const ggml_context_ptr scratch_{ggml_init({ggml_tensor_overhead(), nullptr, true})};
    std::atomic<bool> busy_{false};
    std::promise<void> ended_;
    std::thread beats_;
};

}  // namespace moe::rpc
