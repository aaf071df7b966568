// What the patched RPC backend offers: messages of our own on its connection, and a say in what a worker serves. C++.
#pragma once

#include <string>
#include <string_view>

#include "ggml-backend.h"

namespace moe {

// On a leaf: a weight that a worker streams. Its handle lies where a local stream's would.
constexpr int32_t kRemoteFlag = 1 << 29;
// After this long without a sign of life, either side gives the other up.
constexpr int kLinkPatienceSeconds = 10;

// The worker's side. One thread makes all the calls, and whatever they throw ends the connection.
class RpcHandler {
public:
    virtual ~RpcHandler() = default;

    virtual void listening() = 0;
    virtual void connected(int socket, ggml_backend_t backend) = 0;
    // `refusal` is empty if the client left by itself.
    virtual void disconnected(const std::string& refusal) noexcept = 0;
    // Until then a client may only ask about the device.
    virtual bool knows_client() const = 0;
    // `tensor` is null or lies within one of the client's buffers, which take `buffer_bytes` together.
    virtual std::string receive(std::string_view message, ggml_tensor* tensor, uint64_t buffer_bytes,
                                bool wants_reply) = 0;
    // Before each computation. A fresh graph is as the client sent it.
    virtual void admit(ggml_cgraph* graph, bool fresh) = 0;
};

struct RpcCalls {
    static constexpr const char* kName = "pymoe_rpc_calls";

    bool (*is_worker)(ggml_backend_t);
    // Does not wait. The reply is there once the backend has been synchronized, unless the link is lost.
    void (*send)(ggml_backend_t, std::string_view message, const ggml_tensor* tensor, std::string* reply);
    // From then on nothing blocks or aborts, and what is read from the worker is zeros.
    bool (*lost)(ggml_backend_t);
    // Returns only if it cannot listen.
    void (*serve)(const char* endpoint, ggml_backend_dev_t device, int threads, RpcHandler& handler);
};

}  // namespace moe
