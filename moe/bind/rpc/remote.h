// One of ggml's RPC devices, as a server talks to it in cluster/protocol.h's messages.
#pragma once

#include "bind/rpc/calls.h"
#include "ggml-cpp.h"

namespace moe {

bool is_remote(ggml_backend_dev_t device);
// Throws if the RPC backend is not loaded.
const RpcCalls& rpc_calls();
// A server and its workers must have the same. It covers the pin, the patches and all of our source.
const char* protocol_version();
// For one of `devices` that share this machine's RAM and drives.
Capacity capacity_of(ggml_backend_dev_t device, int devices, const Settings& settings, double expert_bytes);

class Remote {
public:
    // The connection stays open for as long as a Remote or a buffer of that device lives. Throws an Error, as all these
    // do.
    explicit Remote(ggml_backend_dev_t device);

    // Not for a stock RPC server.
    bool is_worker() const { return calls_.is_worker(backend_.get()); }
    bool lost() const { return calls_.lost(backend_.get()); }
    std::atomic<bool>& taken() const { return calls_.taken(backend_.get()); }
    std::string describe_loss() const;
    [[noreturn]] void fail(const std::string& cause) const;

    void tell(const Json& message, const ggml_tensor* tensor = nullptr) const;
    // One question at a time, whose answer must be taken.
    void post(const Json& question, const ggml_tensor* tensor = nullptr);
    Json answer();
    Json ask(const Json& question, const ggml_tensor* tensor = nullptr);

    const ggml_backend_dev_t device;
    const std::string address;

private:
    const RpcCalls& calls_ = rpc_calls();
    const ggml_backend_ptr backend_;
    std::string reply_;
};

}  // namespace moe
