// A model's layers on other machines, as the server sees them.
#pragma once

#include <list>

#include "bind/ggml/pass/paused_graph.h"
#include "bind/ggml/streamed_weights.h"
#include "bind/rpc/remote.h"
#include "engine/stream/streamer.h"

struct llama_model_params;

namespace moe {

class Workers {
public:
    struct Worker {
        explicit Worker(ggml_backend_dev_t device) : link(device) {}

        Remote link;
        Offer offer;
        std::optional<Index> index;  // the experts that it streams
        ggml_backend_buffer_ptr empty_buffer;
        Shape shape;
        std::optional<Report> report;
    };

    // Null if the model's devices include none. Throws an Error unless they all have this model.
    static std::shared_ptr<Workers> open(const llama_model& model, const ModelFiles& files);
    ~Workers();
    static bool are_among(const llama_model& model);
    // By another model of this process. A worker serves one at a time.
    static bool are_taken(const llama_model& model);
    // Takes them out of a model's devices. True if there were any.
    static bool leave_out(llama_model& model);

    // Loading: split.cpp.

    void split(const llama_model& model, const llama_model_params& params, const ModelFiles& files,
               const Settings& settings);
    // The output counts as one more layer.
    ggml_backend_dev_t device_for(int layer) const { return devices_.at(layer); }
    const std::string& describe_split() const { return description_; }

    // Takes the workers' own out of `placeholders`.
    void assign(const ModelFiles& files, StreamedWeights::Placeholders& placeholders, int top_k, bool dry);
    // Whether a worker has read this weight from its own drive.
    bool load(const ggml_tensor* weight);
    void describe_router(int block, const RouterNames& names);

    // Running: workers.cpp.

    // Has them size their slots, once a context has its buffers.
    void start(uint64_t kept_bytes);
    // `stage` gives that of a machine's layers. Throws an Error.
    void run(const Streamer::Batch& batch, const std::function<Stage(const Index&)>& stage,
             const std::function<void()>& compute);
    PausedGraph::Shelf shelf(size_t micro_batch);
    bool lack_slots() const;
    // Why one is out of reach, or nothing. It does not wait.
    std::string loss() const;
    // By address. In a batch they may be a quarter of a second old, or as old as the batch.
    std::map<std::string, Report> reports();
    // For experts, by their last reports.
    uint64_t waited_ns() const;

    const std::list<Worker>& all() const { return workers_; }

private:
    Worker* holder_of(const ggml_tensor* tensor);
    void take_status(Worker& worker);

    std::list<Worker> workers_;
    std::vector<ggml_backend_dev_t> devices_;
    std::string description_;
    bool takes_ = false;
    mutable std::mutex exchanging_, notes_mutex_;  // the second guards reports
    std::atomic<bool> started_{false};
    uint64_t reported_at_ = 0;
};

}  // namespace moe
