// What the patched RPC backend offers libllama.
#pragma once

#include "cluster/device.h"
#include "ggml-backend.h"

namespace moe {

// On a leaf: a weight that a worker streams. Its handle lies where a local stream's would.
constexpr int32_t kRemoteFlag = 1 << 29;

// Looks at each graph before it runs, and throws to refuse it. A fresh one is as the server sent it.
using Admission = std::function<void(ggml_cgraph* graph, bool fresh)>;

struct RpcCalls {
    static constexpr const char* kName = "pymoe_rpc_calls";

    // The server's side, for a backend of the RPC device.

    bool (*is_worker)(ggml_backend_t);
    // Does not wait. The reply is there once the backend has been synchronized, unless the link is lost.
    void (*send)(ggml_backend_t, std::string_view message, const ggml_tensor* tensor, std::string* reply);
    // From then on nothing blocks or aborts, and what is read from the worker is zeros.
    bool (*lost)(ggml_backend_t);
    // Whether a model of this process has layers there. It is kept with the connection.
    std::atomic<bool>& (*taken)(ggml_backend_t);

    // The worker's side: upstream's RPC server on that backend, for one connection.
    std::unique_ptr<Device> (*serve)(ggml_backend_t, Admission);
};

}  // namespace moe
