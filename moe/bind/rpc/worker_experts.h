// A worker's experts, streamed on one of ggml's devices.
#pragma once

#include "bind/ggml/streamed_weights.h"
#include "cluster/device.h"

namespace moe {

class WorkerExperts final : public DeviceExperts {
public:
    struct Setup {
        ModelFiles model;
        std::vector<std::string> shard_names;
        Settings settings;
        ggml_backend_dev_t device;
        int threads;
        Log log;
    };

    explicit WorkerExperts(const Setup& setup) : setup_(setup) {}
    // Reports the stats.
    ~WorkerExperts() override;

    // Throws if it refuses.
    void admit(ggml_cgraph* graph, bool fresh);

    Offer offer(double expert_bytes, uint64_t buffer_bytes) override;
    std::string type_name(int type) const override { return ggml_type_name(ggml_type(type)); }
    Streamer& start(const Index& index, const std::vector<TensorEntry>& by_handle, uint64_t buffer_bytes,
                    uint64_t other_bytes) override;
    void describe_router(int layer, const RouterNames& names) override;
    void begin_batch(Streamer::Batch batch) override;
    std::string end_batch() override;
    Report report() const override { return weights_->report(); }

private:
    StreamedWeights::Options size_slots(const Index& index, uint64_t buffer_bytes, uint64_t other_bytes) const;

    const Setup& setup_;
    Machine machine_;  // before the server allocated anything
    bool in_batch_ = false;
    ggml_context_ptr context_;
    std::vector<ggml_tensor*> by_handle_;
    std::unique_ptr<StreamedWeights> weights_;
};

}  // namespace moe
