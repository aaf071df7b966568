// A streamed model's state inside libllama: its placeholder tensors, its banks and its streamer.
#pragma once

#include <deque>
#include <map>
#include <utility>

#include "backend/expert_stream.h"
#include "core/streamer.h"
#include "ggml-cpp.h"

struct llama_model;

namespace moe {

void log_line(const std::string& line);

struct ModelStream {
    ModelStream(Settings settings, Shards shards, bool dry_load);
    // Reports the stats.
    ~ModelStream();

    // Places each layer, lays the slots out and, unless this is a dry load, starts streaming.
    void allocate(const llama_model& model);
    Report report() const;
    void publish_stats();

    Settings settings;
    const Shards shards;
    const bool dry_load;                         // upstream is only measuring memory
    std::map<std::string, TensorEntry> tensors;  // all of the file's
    uint64_t lazy_bytes = 0;                     // of tables that stay on the drive
    bool upstream_repacks = false;               // experts that are resident in RAM
    ggml_context_ptr context;
    std::map<std::string, ggml_tensor*> placeholders;

    std::optional<Index> index;
    Layout layout;
    std::vector<ggml_backend_dev_t> devices;  // Placement::device counts in here
    std::vector<ggml_backend_buffer_ptr> empty_buffers;
    std::deque<ggml_expert_stream> streams;
    std::unique_ptr<Streamer> streamer;

    // By layer, learnt from the first graph.
    struct Routing {
        std::atomic<bool> described{false}, mixed{false}, logits{false};
        int input_width = 0;
    };
    std::deque<Routing> routing;

    // The hand-over that the batch made last.
    int claimed_layer = -1;
    const ggml_tensor* claimed_ids = nullptr;

    mutable std::mutex error_mutex;
    std::string batch_error;
    bool published = false;
};

extern const ggml_expert_calls kExpertCalls;

// Calls `action` for every model that is streaming, oldest first.
void for_each_stream(const std::function<void(ModelStream&)>& action);

}  // namespace moe
