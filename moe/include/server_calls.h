// What llama-server's hooks ask of libllama. It is C++, and no part of the stable interface.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "include/pymoe.h"

namespace moe {

struct Load {
    std::vector<std::string> paths;
    llama_model_params model;
    llama_context_params context;
};

struct LoadRequest {
    Load target;
    std::optional<Load> draft = {};  // without paths, a context on the target's weights
    pymoe_server server = {};
    bool projector_on_gpu = true, prompt_store = false;
    bool choose_context = false, choose_batch = false, choose_micro_batch = false;
    bool choose_layers = false, choose_tier = false;
    uint64_t memory = 0;  // replaces the RAM that may be used
    bool pretend = false, only_describe = false;
};

struct LoadPlan {
    bool fits, has_experts;
    uint32_t context, batch, micro_batch;
    std::optional<int> gpu_layers;
    int32_t prompt_cache_mib, checkpoints;
    std::string json;
    std::vector<std::string> lines;
};

inline constexpr const char* kNoMemoryLeft =
    "ONEBIT_MOE_SLOTS=auto finds no memory left for experts: lower --ctx-size, --ubatch-size or --cache-ram, or use a "
    "smaller quant";

// With SLOTS=auto, the calling thread's next load of the target follows the plan. Throws.
PYMOE_API LoadPlan plan_load(LoadRequest request);

struct ExpectedBatch {
    // Where upstream would have ended the batch. A micro-batch ends there instead.
    struct Break {
        int32_t after;  // tokens of the batch
        // If set, gives the room for the sequence's partial state at the break, which covers those positions.
        std::function<uint8_t*(size_t bytes, llama_pos first, llama_pos last)> checkpoint;
    };

    std::vector<Break> breaks;  // in order, and only in a batch of one sequence
    llama_seq_id sequence = 0;
    std::function<void(double share)> progress;
};

// Holds for the calling thread's batches on a streamed model, until it is called with null.
PYMOE_API void expect_batch(const ExpectedBatch* batch);
// Whether a batch reads each expert once, so that one long batch beats several short ones.
PYMOE_API bool passes_once(const llama_context& context);
// The devices and settings that libllama has settled on, as far as they change what a sequence's state comes to.
PYMOE_API std::string describe_computation(const llama_context& context);

// Workers. Each of the strings is a cause, or empty.

// Has them size their slots. Otherwise the first batch does.
PYMOE_API std::string start_workers(llama_context& context);
PYMOE_API std::string lost_worker();
PYMOE_API std::string last_worker_failure();
// Waits for a batch's outputs. False if a worker was lost before they came, and then pymoe_context_error() says so.
PYMOE_API bool confirm_outputs(llama_context& context);
// The worker's own main(). An empty device is the usual one.
PYMOE_API int run_worker(const std::string& model, const std::string& endpoint, const std::string& device, int threads);

// A sequence's state, in two parts: cells that are only ever appended to, and a *head* that each token replaces
// (sliding windows and recurrent state). Reading a part that does not fit throws; clear the sequence then.
class PYMOE_API SequenceState {
public:
    // The window of a sliding-window model counts as appended to if it is kept whole.
    SequenceState(llama_context& context, llama_seq_id sequence, bool whole_window);
    ~SequenceState();

    // If not, the cells of all positions and the head come as one piece, from write_cells().
    bool divisible() const;
    bool has_head() const;

    // Appends those at positions [first, end). Returns the fewest that any cache has of them.
    size_t write_cells(llama_pos first, llama_pos end, std::string& bytes) const;
    // Keeps those before `end`, but needs room for all.
    void read_cells(std::string_view bytes, llama_pos end);
    void write_head(std::string& bytes) const;
    void read_head(std::string_view bytes);

private:
    struct Parts;
    const std::unique_ptr<Parts> parts_;
};

}  // namespace moe
