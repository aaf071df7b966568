// A server's connection to one worker.
#pragma once

#include "ggml-cpp.h"
#include "llama/workers/protocol.h"

namespace moe {

bool is_remote(ggml_backend_dev_t device);

class Link {
public:
    // It stays open for as long as a Link or a buffer of that device lives. Throws an Error, as all these do.
    explicit Link(ggml_backend_dev_t device);

    // Not for a stock RPC server.
    bool is_worker() const { return calls_.is_worker(backend_.get()); }
    bool lost() const { return calls_.lost(backend_.get()); }
    std::string describe_loss() const;
    [[noreturn]] void fail(const std::string& cause) const;

    void tell(const Json& message, const ggml_tensor* tensor = nullptr) const;
    // One question at a time, whose answer must be taken.
    void post(const Json& question, const ggml_tensor* tensor = nullptr);
    Json answer();
    Json ask(const Json& question, const ggml_tensor* tensor = nullptr);

    // The last failure of any link, for whoever only learns that a load has failed.
    static std::string last_failure();

    const ggml_backend_dev_t device;
    const std::string address;

private:
    const RpcCalls& calls_ = rpc_calls();
    const ggml_backend_ptr backend_;
    std::string reply_;
};

}  // namespace moe
