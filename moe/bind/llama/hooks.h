// What the patched libllama calls, in the order in which it does. Each does nothing for a model that is not streamed.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "bind/llama/load_options.h"

class llama_batch_allocr;
struct llama_model_loader;
struct llama_ubatch;
struct llama_memory_context_i;
struct llm_graph_context;
struct LLM_TN_IMPL;

namespace moe::hook {

// Loading.

// Those that are given or, with null, the calling thread's. Throws if the files are damaged, where upstream would abort
// or not say how.
LoadOptions begin_load(const LoadOptions* given, const std::string& path, const std::vector<std::string>& splits);
// Decides whether to stream.
void open(llama_model& model, llama_model_loader& loader, const llama_model_params& params, const std::string& path,
          const std::vector<std::string>& splits, const LoadOptions& options);
// With workers, the device of a layer or, past the last, of the output. Otherwise null.
ggml_backend_dev_t device_for(const llama_model& model, int layer);
// A tensor without data in place of a routed experts' weight, or null to load the tensor as usual.
ggml_tensor* create_tensor(llama_model& model, llama_model_loader& loader, const LLM_TN_IMPL& name,
                           const std::initializer_list<int64_t>& shape, int flags);
// Allocates the slots, once the dense weights have their buffers and before they are read.
void allocate(llama_model& model);
void loaded(llama_model& model, const llama_model_loader& loader);
inline void load_failed(const LoadOptions* given, const std::exception& error) {
    if (given && given->on_failure) given->on_failure(error.what());
}
void add_slot_memory(const llama_model& model, std::map<ggml_backend_buffer_type_t, size_t>& sizes);

// Once a context has its memory.
void memory_created(llama_context& context);
// Upstream's own expert cache would read from the missing data.
size_t moe_cache_size(const llama_model& model, size_t asked);
// While the scheduler has its largest graph.
void graph_reserved(llama_context& context);

// The hidden states for an MTP head have a row for each token of a batch. A pass's would take the place of slots.
bool has_room_for_hidden_states(const llama_context& context);

// Their batches begin and end one at a time, so there is no pipeline.
bool has_workers(const llama_model& model);

// Building a graph.

struct Routing {
    ggml_tensor *experts, *input, *selection, *probabilities;
    int gating;
    int64_t top_k;
};
// The substituting top-k, or null to use the router's own.
ggml_tensor* route(const llm_graph_context& graph, const Routing& routing);
// Throws for a graph that upstream would abort on.
void graph_built(const llm_graph_context& built);

// Running it.

// Around llama.h's calls for a batch. It fails one whose outputs a lost worker has not sent.
int process(llama_context& context, const std::function<int()>& batch);
// After state has been copied out: its size, or 0 and a log line if a lost worker has left zeros in it.
size_t if_whole(const llama_context& context, size_t size, llama_state_seq_flags flags = 0);
// The size for the next micro-batch, after that many of the batch's tokens.
uint32_t until_break(const std::vector<uint32_t>& breaks, uint32_t most, uint32_t taken);
// While the result lives, the batch seems to end at its next break.
std::shared_ptr<void> hide_past_break(llama_batch_allocr& batch);

// Builds and computes one micro-batch.
using Process = std::function<ggml_status(const llama_ubatch&)>;
// Keep the result until the batch's micro-batches are done.
std::shared_ptr<void> start_pass(llama_context& context, llama_memory_context_i& memory, uint32_t tokens,
                                 bool has_samplers, Process process);
// Before a micro-batch is applied to the memory. It may run other batches, and take this micro-batch and the next ones
// through all but their last layers.
void run_ahead(llama_context& context);
// After that. True if it has run a graph that it had kept, and which has no outputs.
bool run_again(llama_context& context, const llama_ubatch& batch, ggml_status& status);
// Before the graph's inputs are set.
void graph_allocated(llama_context& context);
// Calls `compute`, waits for its graph, releases its slots, and fails if any read did.
ggml_status run_batch(llama_context& context, const llama_ubatch& batch, ggml_abort_callback abort, void* abort_data,
                      const std::function<ggml_status()>& compute);

// For a large batch upstream runs a host layer's matmul on a GPU, from a copy of the experts. This fills that copy.
bool copy_experts(const llama_model& model, ggml_backend_t backend, const ggml_tensor* weights, ggml_tensor* copy,
                  ggml_cgraph* split);

}  // namespace moe::hook
