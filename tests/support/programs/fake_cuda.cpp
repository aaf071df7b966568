// The CUDA hand-over's host side, over the real streamer and a fake runtime, in seeded runs with faults.
// Usage: fake-cuda SCRATCH_FILE SEEDS. It prints how often each path was taken, and aborts at the first wrong result.
#include <climits>
#include <map>
#include <numeric>
#include <random>

#include "backends/cuda/handover.h"
#include "backends/cuda/table.h"
#include "bind/ggml/streamed_weights.h"
#include "fake_card.h"
#include "ggml-backend-impl.h"
#include "platform/platform.h"

using namespace moe;
using cuda::Handover;

namespace {

constexpr int kLayers = 3, kExperts = 8, kTopK = 2, kParts = 3;
struct Row {  // of Q8_0
    ggml_fp16_t scale;
    int8_t quants[kWidth];
};
constexpr size_t kPartBytes = kWidth * sizeof(Row);
std::map<std::string, int> seen;

// Its memory is the CPU's.
ggml_backend_dev_t fake_device() {
    static ggml_backend_reg registry = {};
    static ggml_backend_device device = {};
    registry.iface.get_proc_address = [](ggml_backend_reg_t, const char* name) -> void* {
        const ggml_backend_compare_twin_t compare = [](ggml_backend_dev_t, ggml_type, int64_t, int64_t) {
            return faults.twin_differs ? ggml_twin_comparison{100, 1, 0, 4} : ggml_twin_comparison{100, 0, 3, 4};
        };
        if (strcmp(name, GGML_BACKEND_COMPARE_TWIN) == 0) return reinterpret_cast<void*>(compare);
        return strcmp(name, GGML_BACKEND_COPY_CALLS) == 0 ? const_cast<ggml_copy_calls*>(&kFakeCopyCalls) : nullptr;
    };
    device.reg = &registry;
    device.iface.get_name = [](ggml_backend_dev_t) { return "Fake0"; };
    device.iface.get_type = [](ggml_backend_dev_t) { return GGML_BACKEND_DEVICE_TYPE_GPU; };
    device.iface.get_memory = [](ggml_backend_dev_t, size_t* free, size_t* total) { *free = *total = GiB; };
    device.iface.get_buffer_type = [](ggml_backend_dev_t) { return ggml_backend_cpu_buffer_type(); };
    device.iface.supports_op = [](ggml_backend_dev_t, const ggml_tensor*) { return true; };
    return &device;
}

// Reads each expert as upstream's kernels do.
void matmul(const ggml_tensor& weights, const void* gate, const cuda::Epilogue& epilogue, const ggml_tensor* input,
            const ggml_tensor* ids, void* into) {
    const auto* const in = static_cast<const float*>(input->data);
    const std::vector<float> copied(in, in + ggml_nelements(input));
    auto* out = static_cast<float*>(into);
    for (int64_t row = 0; row < ggml_nelements(ids); ++row) {
        const int32_t expert =
            static_cast<const int32_t*>(ids->data)[row / kTopK * (ids->nb[1] / sizeof(int32_t)) + row % kTopK];
        int8_t x[kWidth];
        const float scale = quantize(&copied[(input->ne[1] == 1 ? row / kTopK : row) * kWidth], x);
        for (int at = expert * kWidth; at < (expert + 1) * kWidth; ++at) {
            const auto sum = [&](const void* base) {
                const Row& own = ggml_cuda_weights_for(static_cast<const Row*>(base), expert)[at];
                return ggml_fp16_to_fp32(own.scale) * scale * std::inner_product(x, x + kWidth, own.quants, 0);
            };
            const float gate_sum = gate ? sum(gate) : 0;
            *out++ = finish(epilogue, at, sum(weights.data), gate ? &gate_sum : nullptr);
        }
    }
}

// A node between two matmuls.
void negate(const ggml_tensor& tensor) {
    auto* const values = static_cast<float*>(tensor.data);
    std::transform(values, values + ggml_nelements(&tensor), values, std::negate());
}

// One batch size's graph, with what ggml-cuda keeps for it.
struct Graph {
    struct Layer {
        ggml_tensor *choice, *ids, *input, *up, *down;
    };
    std::vector<Layer> layers;
    ggml_backend_buffer_ptr memory;
    int runs = 0;
    std::vector<FakeCard::Chunk> chunks;
    Handover::Script script;
};

class Run {
public:
    Run(const std::string& path, int seed);
    void batch();

private:
    bool chance(double share) { return std::bernoulli_distribution(share)(random_); }
    ggml_tensor* weights(int layer, int part) const { return tensors_[layer * kParts + part]; }
    ggml_tensor resident(int layer, int part);
    cuda::Epilogue epilogue(bool is_up) const {
        return {fused_ ? biases_.data() : nullptr, nullptr, 0, 0, is_up ? 2.f : 0};
    }
    Graph& graph_for(int tokens);
    void randomize(const Graph& graph);
    void evaluate(const Graph& graph);
    void compute(Graph& graph);
    void compare(const Graph& graph);

    std::minstd_rand random_;
    const bool fused_ = chance(0.7), chooses_ = chance(0.2);
    const ggml_context_ptr context_{ggml_init({MiB, nullptr, true})};
    bool refused_ = false;
    int twin_lines_ = 0;
    std::vector<Row> values_;
    std::vector<float> biases_;
    std::vector<ggml_tensor*> tensors_;
    std::optional<StreamedWeights> streamed_;
    std::map<int, Graph> graphs_;
    FakeCard* const card_ = new FakeCard;
    Handover handover_{std::unique_ptr<cuda::Card>(card_)};
};

Run::Run(const std::string& path, int seed)
    : random_(seed + 1), values_(kLayers * kParts * kExperts * kWidth), biases_(kExperts * kWidth) {
    for (Row& row : values_) {
        row.scale = ggml_fp32_to_fp16(1);
        for (int8_t& quant : row.quants) quant = int(random_() % 9) - 4;
    }
    for (float& bias : biases_) bias = random_() % 9;
    Environment& environment = system_environment();
    environment.replace(path, {reinterpret_cast<const char*>(values_.data()), values_.size() * sizeof(Row)});
    std::vector<TensorEntry> entries;
    StreamedWeights::Placeholders placeholders;
    for (int layer = 0; layer < kLayers; ++layer) {
        for (const char* part : {"gate", "up", "down"}) {
            const std::string name = format("blk.%d.ffn_%s_exps.weight", layer, part);
            const uint64_t bytes = kExperts * kPartBytes;
            entries.push_back({name, GGML_TYPE_Q8_0, {kWidth, kWidth, kExperts}, bytes, 0, entries.size() * bytes});
            tensors_.push_back(ggml_new_tensor_3d(context_.get(), GGML_TYPE_Q8_0, kWidth, kWidth, kExperts));
            placeholders[name] = tensors_.back();
        }
    }
    StreamedWeights::Options options;
    const double slots[] = {1, 3, 8, 14, kLayers * kExperts};
    options.settings.slots = Budget{Budget::Unit::Count, slots[seed % std::size(slots)]};
    options.settings.ram_bytes = chance(0.6) ? random_() % 30 * kParts * kPartBytes : 0;
    options.settings.warm = false;
    options.settings.overlap = chance(0.8);
    options.choice.usual = [](int) { return fake_device(); };
    if (chance(0.6)) options.settings.cpu_share = chance(0.2) ? 0 : chance(0.5) ? 0.5 : 1;
    faults.twin_differs = chance(0.25);
    options.log = [this](const std::string& line) {
        seen["refused pin"] += line.find("refuses to pin") != line.npos;
        twin_lines_ +=
            line.find("its q8_0 experts over the bus, which is slower: 1 of 100 results differ") != line.npos;
    };
    faults.pins_left = chance(0.3) ? 2 : INT_MAX;  // those for staging come first
    streamed_.emplace(environment, Index({environment.open(path)}, entries, kTopK), placeholders, options);
    card_->eager = chance(0.5);
    REQUIRE(twin_lines_ == (faults.twin_differs && !streamed_->report().comparisons.empty()));
    seen["twin differs"] += twin_lines_;
}

ggml_tensor Run::resident(int layer, int part) {
    ggml_tensor tensor = *weights(layer, part);
    tensor.data = &values_[(layer * kParts + part) * kExperts * kWidth];
    return tensor;
}

Graph& Run::graph_for(int tokens) {
    Graph& graph = graphs_[tokens];
    if (graph.memory) return graph;
    ggml_context* const c = context_.get();
    for (int layer = 0; layer < kLayers; ++layer) {
        ggml_tensor* const order = ggml_new_tensor_2d(c, chooses_ ? GGML_TYPE_F32 : GGML_TYPE_I32, kExperts, tokens);
        ggml_tensor* const ids =
            chooses_ ? build_choice(c, ggml_expert_stream_of(weights(layer, 0)), kTopK, order, order, nullptr)
                     : ggml_view_2d(c, order, kTopK, tokens, order->nb[1], 0);
        ggml_tensor* const input = ggml_new_tensor_3d(c, GGML_TYPE_F32, kWidth, 1, tokens);
        ggml_tensor* const up = ggml_mul_mat_id(c, weights(layer, 1), input, ids);
        graph.layers.push_back(
            {order, ids, input, up, ggml_mul_mat_id(c, weights(layer, 2), fused_ ? up : ggml_neg_inplace(c, up), ids)});
    }
    graph.memory.reset(ggml_backend_alloc_ctx_tensors_from_buft(c, ggml_backend_cpu_buffer_type()));
    // As where a fused result takes the memory of its input.
    for (const Graph::Layer& layer : graph.layers) layer.down->data = layer.up->data;
    return graph;
}

void Run::randomize(const Graph& graph) {
    for (const Graph::Layer& layer : graph.layers) {
        auto* const input = static_cast<float*>(layer.input->data);
        std::generate_n(input, ggml_nelements(layer.input), [this] { return float(random_() % 5) - 2; });
        const auto shuffle = [&](auto* rows) {
            for (int64_t token = 0; token < layer.choice->ne[1]; ++token, rows += kExperts) {
                std::iota(rows, rows + kExperts, 0);
                std::shuffle(rows, rows + kExperts, random_);
            }
        };
        chooses_ ? shuffle(static_cast<float*>(layer.choice->data))
                 : shuffle(static_cast<int32_t*>(layer.choice->data));
    }
}

void Run::evaluate(const Graph& graph) {
    for (int index = 0; index < kLayers; ++index) {
        const Graph::Layer& layer = graph.layers[index];
        if (chooses_) handover_.choose(layer.ids);
        for (ggml_tensor* node : {layer.up, layer.down}) {
            const cuda::Epilogue after = epilogue(node == layer.up);
            const auto kernel = [&](const ggml_tensor* placed, const ggml_tensor* gate, ggml_tensor* result) {
                REQUIRE(!ggml_expert_stream_of(placed));
                card_->enqueue([node, after, own = *placed, gates = gate ? gate->data : nullptr, into = result->data] {
                    matmul(own, gates, after, node->src[1], node->src[2], into);
                });
            };
            handover_.multiply(node, fused_ && node == layer.up ? weights(index, 0) : nullptr, node, kernel, after);
            if (!fused_ && node == layer.up) card_->enqueue([node] { negate(*node); });
        }
    }
}

// As the patched ggml_backend_cuda_graph_compute does.
void Run::compute(Graph& graph) {
    const Graph::Layer& first = graph.layers[0];
    const bool uses_graph = graph.runs++ > 0 && Handover::may_capture(first.up) && Handover::may_capture(first.ids);
    const bool captures = uses_graph && (graph.chunks.empty() || Handover::is_outdated(graph.script));
    ++seen[!uses_graph ? "direct" : !captures ? "replayed" : graph.chunks.empty() ? "captured" : "captured again"];
    const Handover::Capture capture = {&graph.script, [&] { return graph.chunks.size(); },
                                       [&] {
                                           if (FakeCard::Chunk chunk = card_->end_capture(); !chunk.empty())
                                               card_->launch(graph.chunks.emplace_back(chunk));
                                       },
                                       [&] { card_->begin_capture(); }};
    handover_.begin(captures ? &capture : nullptr);
    if (captures) {
        graph.chunks.clear();
        capture.resume();
        evaluate(graph);
        card_->launch(graph.chunks.emplace_back(card_->end_capture()));
    } else if (uses_graph) {
        seen["uncut"] += graph.chunks.size() == 1;
        handover_.replay(graph.script, graph.chunks.size(), [&](size_t chunk) { card_->launch(graph.chunks[chunk]); });
    } else {
        evaluate(graph);
    }
    handover_.end();
    card_->synchronize();
}

void Run::compare(const Graph& graph) {
    for (int index = 0; index < kLayers; ++index) {
        const Graph::Layer& layer = graph.layers[index];
        std::vector<float> expected(ggml_nelements(layer.down));
        ggml_tensor hidden = *layer.up;
        hidden.data = expected.data();
        matmul(resident(index, 1), fused_ ? resident(index, 0).data : nullptr, epilogue(true), layer.input, layer.ids,
               hidden.data);
        if (!fused_) negate(hidden);
        matmul(resident(index, 2), nullptr, epilogue(false), &hidden, layer.ids, expected.data());
        REQUIRE(std::any_of(expected.begin(), expected.end(), [](float value) { return value != 0; }));
        REQUIRE(memcmp(expected.data(), layer.down->data, ggml_nbytes(layer.down)) == 0);
    }
}

void Run::batch() {
    Streamer::Batch batch;
    batch.tokens = chance(0.6) ? 1 : chance(0.5) ? 3 : 40;
    batch.dry = chance(0.05);
    Graph& graph = graph_for(batch.tokens);
    randomize(graph);
    faults.no_room = chance(0.1);
    faults.refuse_copies = chance(0.01);
    const uint64_t uploaded = streamed_->streamer()->stats().uploaded_bytes;
    card_->merges = card_->fetches = 0;
    streamed_->begin_batch(batch);
    compute(graph);
    const int passes = streamed_->streamer()->passes();
    const std::string error = streamed_->end_batch();
    const bool had_no_room = faults.no_room.exchange(false);
    refused_ |= faults.refuse_copies.exchange(false);

    if (error.empty() && !batch.dry) {
        seen["in passes"] += passes > 1;
        seen["chosen"] += chooses_;
        seen["from the tier"] += streamed_->streamer()->stats().uploaded_bytes > uploaded;
        seen["on the CPU"] += card_->merges > 0;
        seen["input sent apart"] += card_->fetches > 0;
        REQUIRE(card_->fetches == 0 || chooses_ || !fused_);
        REQUIRE(card_->merges == 0 || twin_lines_ == 0);
        return compare(graph);
    }
    if (!error.empty()) fprintf(stderr, "%s\n", error.c_str());
    const bool no_room = error.find("no room") != std::string::npos;
    REQUIRE(error.empty() || (no_room ? had_no_room : refused_ && error.find("failed a copy") != std::string::npos));
    ++seen[error.empty() ? "warm-up" : no_room ? "no room" : "failed copy"];
    const ggml_tensor* last = graph.layers.back().down;
    const auto* const values = static_cast<const float*>(last->data);
    if (error.empty() && batch.tokens > 1 && !fused_)
        REQUIRE(std::all_of(values, values + ggml_nelements(last), [](float value) { return value == 0; }));
}

}  // namespace

int main(int, char** arguments) {
    for (int seed = 0; seed < atoi(arguments[2]); ++seed) {
        fprintf(stderr, "seed %d\n", seed);
        Run run(arguments[1], seed);
        for (int i = 0; i < 40; ++i) run.batch();
    }
    for (const auto& [path, count] : seen) printf("%s: %d\n", path.c_str(), count);
}
