// What libllama keeps of a streamed model, and of each of its contexts.
#pragma once

#include <set>

#include "bind/ggml/pass/keep.h"
#include "bind/ggml/streamed_table.h"
#include "bind/llama/hooks.h"
#include "bind/llama/router_graph.h"
#include "bind/llama/routers.h"
#include "bind/rpc/workers.h"
#include "platform/platform.h"

struct llama_model;
struct llama_context;

namespace moe {

class BatchWatch;
class GrowingCells;
class OnePass;

void log_line(const std::string& line);

// As ONEBIT_MOE_STATS asks.
void publish(const Report& report, const Settings& settings);

struct ModelStream : ModelFiles {
    // Reports the stats.
    ~ModelStream();

    // Places each layer, lays the slots out and, unless this is a dry load, starts streaming.
    void allocate(const llama_model& model);
    void publish_stats();
    void log_once(const std::string& line);
    // Of all the machines together.
    Report report() const;
    Shape live_shape() const;
    // A forked child has none of its threads and none of its slots.
    bool inherited() const { return process_id() != process; }
    // Null after a dry load, and in a forked child.
    Streamer* streamer() const { return weights && !inherited() ? weights->streamer() : nullptr; }

    StreamedWeights::Options options;
    std::function<bool(int block)> on_cpu;  // may be empty
    bool check_tensors = false;
    bool fuses = false;                // any of the model's devices has that trait
    bool keeps_experts = false;        // as a resident model does. It is here only for its workers
    std::shared_ptr<Workers> workers;  // or null
    std::vector<int> blocks;           // with streamed experts, on any machine. A pass numbers its layers by these
    ggml_context_ptr context;
    StreamedWeights::Placeholders placeholders;
    std::mutex taps_mutex;
    std::map<int, Tap> taps;  // by block, once a graph has shown its router

    const uint64_t process = process_id();
    std::atomic<int> warm_ups{0};
    std::atomic<uint64_t> interrupts{0};
    std::mutex log_mutex;
    std::set<std::string> logged;
    std::atomic<bool> passes_are_off{false};
    bool is_aside = false;  // a batch has stepped aside for those that run now
    bool published = false;

    std::unique_ptr<StreamedWeights>
        weights;                           // this machine's, if only of no layer. Last: their threads read the above
    std::unique_ptr<StreamedTable> table;  // of per-layer embeddings, or null
};

struct ContextStream {
    static ContextStream& of(llama_context& context);
    ContextStream();
    ~ContextStream();

    std::shared_ptr<ModelStream> model;  // of the next two, which may be null
    std::unique_ptr<GrowingCells> cells;
    std::unique_ptr<IdleMemory::Account> checkpoints;
    bool decoding = false;
    Keep keep;
    uint64_t live_per_token = 0;  // the most that a pass may have, between two stages
    // Of the batch that is under way.
    bool warming_up = false;
    BatchWatch* watch = nullptr;
    OnePass* pass = nullptr;
    std::string batch_error;
};

// Calls `action` for every model that this process is streaming, oldest first.
void for_each_stream(const std::function<void(ModelStream&)>& action);

}  // namespace moe
