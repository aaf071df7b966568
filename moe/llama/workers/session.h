// What a worker holds for one server, and how it answers that server's messages.
#pragma once

#include "llama/header.h"
#include "llama/workers/protocol.h"

namespace moe {

class WorkerSession {
public:
    struct Setup {
        ModelFiles model;
        std::vector<std::string> shard_names;
        Settings settings;
        ggml_backend_dev_t device;
        int threads;
        Log log;
    };

    // `gone` says whether the server has left, or the worker is to stop.
    WorkerSession(const Setup& setup, ggml_backend_t backend, std::function<bool()> gone);
    // Reports the stats.
    ~WorkerSession();

    bool opened() const { return opened_; }
    bool assigned() const { return index_.has_value(); }
    // These throw if they refuse.
    Json receive(const Json& message, ggml_tensor* tensor, uint64_t buffer_bytes);
    void admit(ggml_cgraph* graph, bool fresh);

private:
    Json open(const Json& message, uint64_t buffer_bytes);
    void assign(const Json& message);
    bool load(ggml_tensor& tensor);
    void describe(const Json& message);
    void start(uint64_t other_bytes, uint64_t buffer_bytes);
    void begin(const Json& message);
    void keep(uint64_t place, const ggml_tensor& tensor);
    void restore(uint64_t place, ggml_tensor& tensor);
    Json status(bool with_report);
    Streamer& streamer();

    const Setup& setup_;
    const ggml_backend_t backend_;
    const std::function<bool()> gone_;
    bool opened_ = false, in_batch_ = false;
    Machine machine_;  // before the server allocated anything

    std::optional<Index> index_;
    ggml_context_ptr context_;
    std::vector<ggml_tensor*> by_handle_;
    std::map<int, RouterNames> routers_;  // by layer
    std::vector<int32_t> token_ids_;
    std::map<uint64_t, std::string> kept_;
    std::unique_ptr<StreamedWeights> weights_;
};

}  // namespace moe
