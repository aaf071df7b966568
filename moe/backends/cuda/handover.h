// The hand-over between a CUDA graph and the expert cache.
//
// Before a layer's first streamed matmul a kernel posts the ids to the host. The host takes them, pins, waits for the
// drive, writes the table of table.h and only then queues the matmul. A captured graph is cut there, and the host does
// the same between two launches. Where the CPU has a share, it is also cut after each matmul, for the CPU's rows to be
// put in. Nothing is ever queued that waits for the host.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "backends/cuda/cpu_share.h"

namespace moe::cuda {

class Handover {
public:
    // What the host does at one node.
    struct Step {
        ggml_tensor node;
        const ggml_tensor* ids = nullptr;
        size_t chunks_before = 0;

        char* home = nullptr;  // the layer's first expert, if they all lie in order
        ggml_expert_route route = {};
        std::atomic<uint32_t>* arrived = nullptr;  // null unless this node posts the route
        int32_t* chosen = nullptr;

        // Of the weights and of a fused gate.
        struct Table {
            const ggml_tensor* weights;
            int64_t* mail;
            char* on_card;
        } tables[2] = {};
        char* zeros = nullptr;

        std::optional<CpuShare::Matmul> shared = {};
        bool collects = false;  // it comes after its matmul, and does nothing else
    };
    // Goes with the chunks of one captured graph.
    struct Script {
        std::vector<Step> steps;
        bool spoiled = false;
    };
    struct Capture {
        Script* script;
        std::function<size_t()> chunks;        // launched so far
        std::function<void()> launch, resume;  // end a chunk, which is none if it is empty, and begin the next
    };
    // Upstream's matmul, on these in place of the weights, the gate's weights and the result.
    using Kernel = std::function<void(const ggml_tensor* weights, const ggml_tensor* gate, ggml_tensor* result)>;

    explicit Handover(std::unique_ptr<Card> card) : card_(std::move(card)) {}

    // False for a node whose launches depend on its route, or which will not be seen again.
    static bool may_capture(const ggml_tensor* node);
    // Around each graph. `capture` is null unless it is being captured.
    void begin(const Capture* capture);
    void end();

    // `node` is the MUL_MAT_ID. A fusion may add a gate, and have another node for its result.
    // `twin` is set if the kernel is the one that the CPU can repeat.
    void multiply(const ggml_tensor* node, const ggml_tensor* gate, ggml_tensor* result, const Kernel& kernel,
                  const std::optional<Epilogue>& twin = {});
    // The substituting top-k.
    void choose(ggml_tensor* node);

    // ggml_cuda_weights_for(), for the host, inside a Kernel.
    char* weights_for(char* weights, int expert) const;

    // Whether the graph must be captured again although its nodes are the same.
    static bool is_outdated(const Script& script);
    void replay(const Script& script, size_t chunks, const std::function<void(size_t chunk)>& launch);

private:
    struct Buffer {
        bool pinned;
        Memory memory = {};
        size_t bytes = 0;
    };
    struct NoRoom {};

    char* room(Buffer& buffer, size_t bytes);
    char* scratch(size_t bytes);
    void give_up(ggml_expert_stream* stream, ggml_tensor* result);
    void make_tables(Step& step, const ggml_tensor* gate);
    void share(Step& step, const ggml_tensor* result, const Epilogue& epilogue);
    void post(Step& step, ggml_expert_stream* stream);
    void perform(Step& step, bool cut);
    void serve(const Step& step);
    void take_route(const Step& step);
    void fill(const Step& step, int pass);
    void run(const Step& step, ggml_tensor* result, const Kernel& kernel);
    void run_in_passes(const Step& step, ggml_tensor* result, const Kernel& kernel);

    const std::unique_ptr<Card> card_;
    Buffer inbox_{true}, mail_[3]{{true}, {true}, {true}}, pass_slots_{true};
    Buffer sums_[3]{{true}, {true}, {true}}, inputs_[3]{{true}, {true}, {true}}, results_[3]{{true}, {true}, {true}};
    Buffer ended_{false};
    Buffer tables_[3]{{false}, {false}, {false}}, zeros_{false}, scratch_{false};
    std::vector<Memory> outgrown_;  // captured graphs may name them

    CpuShare cpu_share_{*card_};
    bool cpu_helps_ = false;  // in the newest route
    const Capture* capture_ = nullptr;
    ggml_expert_stream* routed_ = nullptr;  // whose look_ahead() is due
    const int32_t* ids_ = nullptr;          // the newest route's, or null if it was given up
    std::vector<int32_t> slots_;
};

}  // namespace moe::cuda
