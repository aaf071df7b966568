// include/cpu_twin.h. Each graph runs twice: on resident weights, and on a stream that gives the CPU every expert. So
// what is compared is all that a token goes through, and the kernels are those that upstream really chooses.
#include "backends/cuda/twin/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "backends/cuda/twin/twin.h"
#include "ggml-cpp.h"
#include "include/expert_stream.h"

namespace moe::cuda::twin {
namespace {

constexpr int kExperts = 2, kParts = 2;
constexpr int kWarpsToTry[] = {4, 2, 1, kMostWarps};
constexpr size_t kContextBytes = 1 << 18, kGraphNodes = 16;

enum class Fusion { None, Bias, SwiGlu, GeGlu, Clamped, OpenAi };

class Trial {
public:
    Trial(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows);
    ~Trial();
    ggml_twin_comparison run();

private:
    struct NoRoom {};
    struct Outcome {
        int64_t results = 0, differing = 0;
    };

    static Trial& of(ggml_expert_stream* stream) { return *static_cast<Trial*>(stream->owner); }
    static const ggml_expert_calls kCalls;

    void prepare();
    std::vector<float> draw_input(int tokens);
    std::vector<float> compute(ggml_tensor* const* weights, Fusion fusion, const std::vector<float>& input);
    Outcome compare(Fusion fusion, int tokens);

    const ggml_type type_;
    const int64_t columns_, rows_;
    const ggml_backend_ptr backend_;
    std::mt19937_64 random_;
    std::vector<ggml_context_ptr> contexts_;  // all are kept, since the back end knows a graph by its address
    ggml_backend_buffer_ptr memory_;
    std::vector<uint8_t> bytes_[kParts];
    ggml_tensor *resident_[kParts] = {}, *streamed_[kParts] = {}, *biases_[kParts] = {};
    ggml_expert_bank banks_[kParts] = {};
    ggml_expert_stream streams_[kParts] = {};
    float input_scale_ = 1;

    std::vector<int32_t> experts_;
    int32_t picks_ = 0, first_part_ = 0, end_part_ = 0;
    bool is_claimed_ = false, was_shared_ = false, has_failed_ = false;
};

const ggml_expert_calls Trial::kCalls = [] {
    using Stream = ggml_expert_stream;
    ggml_expert_calls calls = {};
    calls.claim = [](Stream* s, const ggml_tensor*) { return !std::exchange(of(s).is_claimed_, true); };
    calls.input = [](Stream*, const ggml_tensor*) -> const ggml_tensor* { return nullptr; };
    calls.route = [](Stream* s, const ggml_expert_route* route, int32_t*) {
        of(s).was_shared_ = route->cpu_helps;
        of(s).picks_ = route->tokens;
    };
    calls.look_ahead = [](Stream*) {};
    calls.home = [](Stream*) { return -1; };
    calls.remap = [](Stream* s, int32_t, int32_t, int32_t* slots) {
        return std::fill_n(slots, of(s).picks_, -1), true;
    };
    calls.stalls = [](Stream*) { return false; };
    calls.fail = [](Stream* s, const char*) { of(s).has_failed_ = true; };
    calls.cpu_share = [](Stream* s, int32_t first, int32_t end, int32_t* count) -> const int32_t* {
        of(s).first_part_ = first;
        of(s).end_part_ = end;
        *count = int32_t(of(s).experts_.size());
        return of(s).experts_.data();
    };
    calls.start_cpu_share = [](Stream* s, ggml_expert_tile tile, void* context) {
        const Trial& trial = of(s);
        for (int32_t part = trial.first_part_; part < trial.end_part_; ++part) {
            for (const int32_t expert : trial.experts_)
                tile(context, expert, part, &trial.bytes_[part][expert * trial.resident_[part]->nb[2]], 0,
                     int32_t(trial.rows_));
        }
    };
    calls.finish_cpu_share = [](Stream*) { return true; };
    return calls;
}();

Trial::Trial(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows)
    : type_(type), columns_(columns), rows_(rows), backend_(ggml_backend_dev_init(device, nullptr)), experts_{0, 1} {}

Trial::~Trial() {
    for (ggml_expert_stream& stream : streams_) ggml_expert_stream_unregister(&stream);
}

void Trial::prepare() {
    ggml_context* const c = contexts_.emplace_back(ggml_init({kContextBytes, nullptr, true})).get();
    for (int part = 0; part < kParts; ++part) {
        resident_[part] = ggml_new_tensor_3d(c, type_, columns_, rows_, kExperts);
        biases_[part] = ggml_new_tensor_2d(c, GGML_TYPE_F32, rows_, kExperts);
    }
    if (backend_) memory_.reset(ggml_backend_alloc_ctx_tensors(c, backend_.get()));
    if (!memory_) throw NoRoom();
    ggml_backend_buffer_set_usage(memory_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (int part = 0; part < kParts; ++part) {
        bytes_[part] = sample_weights(type_, int(columns_), int(rows_) * kExperts, random_);
        ggml_backend_tensor_set(resident_[part], bytes_[part].data(), 0, bytes_[part].size());
        std::vector<float> bias(rows_ * kExperts);
        for (float& value : bias) value = std::normal_distribution<float>()(random_);
        ggml_backend_tensor_set(biases_[part], bias.data(), 0, ggml_nbytes(biases_[part]));

        banks_[part] = {resident_[part], int32_t(resident_[part]->ne[2]), int32_t(resident_[part]->ne[2])};
        streams_[part] = {&kCalls, this, 0, part, kParts, &banks_[part], 0, kMostTokens, 0};
        if (!ggml_expert_stream_register(&streams_[part])) throw NoRoom();
        streamed_[part] = ggml_dup_tensor(c, resident_[part]);
        *streamed_[part] = *resident_[part];
        ggml_expert_stream_attach(streamed_[part], &streams_[part]);
    }
    // A gate only tells its roundings near zero.
    std::vector<float> sizes = compute(resident_, Fusion::None, draw_input(1));
    for (float& size : sizes) size = std::isnan(size) ? 0 : std::abs(size);
    std::nth_element(sizes.begin(), sizes.begin() + sizes.size() / 2, sizes.end());
    if (std::isnormal(sizes[sizes.size() / 2])) input_scale_ = 2 / sizes[sizes.size() / 2];
}

// Blocks of many sizes. Some are zero, denormal or too small for a half, and one of the third token's is too large.
std::vector<float> Trial::draw_input(int tokens) {
    std::vector<float> input(columns_ * tokens);
    std::normal_distribution<float> normal;
    for (size_t block = 0; block < input.size(); block += kInputBlock) {
        const float rare[] = {0, 1e-39f, 1e-37f, 1e-6f};
        const size_t kind = block % columns_ ? random_() % 32 : std::size(rare);
        const float size = block == size_t(2 * columns_) ? 1e8f
                           : kind < std::size(rare)      ? rare[kind]
                                                         : input_scale_ * std::exp(normal(random_) / 2);
        for (size_t i = block; i < block + kInputBlock; ++i) input[i] = size * normal(random_);
    }
    return input;
}

std::vector<float> Trial::compute(ggml_tensor* const* weights, Fusion fusion, const std::vector<float>& values) {
    const int64_t tokens = values.size() / columns_;
    ggml_context* const c = contexts_.emplace_back(ggml_init({kContextBytes / 8, nullptr, true})).get();
    ggml_tensor *input = ggml_new_tensor_3d(c, GGML_TYPE_F32, columns_, 1, tokens),
                *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, tokens);
    const auto product = [&](int part) {
        ggml_tensor* const sums = ggml_mul_mat_id(c, weights[part], input, ids);
        return fusion == Fusion::Bias || fusion == Fusion::OpenAi ? ggml_add_id(c, sums, biases_[part], ids) : sums;
    };
    ggml_tensor* result = product(1);
    if (fusion == Fusion::SwiGlu) result = ggml_swiglu_split(c, product(0), result);
    if (fusion == Fusion::GeGlu) result = ggml_geglu_split(c, product(0), result);
    if (fusion == Fusion::Clamped) result = ggml_swiglu_clamp(c, product(0), result, 3);
    if (fusion == Fusion::OpenAi) result = ggml_swiglu_oai(c, product(0), result, 1.702f, 7);
    ggml_cgraph* const graph = ggml_new_graph_custom(c, kGraphNodes, false);
    ggml_build_forward_expand(graph, result);

    const ggml_backend_buffer_ptr memory(ggml_backend_alloc_ctx_tensors(c, backend_.get()));
    if (!memory) throw NoRoom();
    std::vector<int32_t> picks(tokens);
    for (int64_t token = 0; token < tokens; ++token) picks[token] = (token + 1) % kExperts;
    ggml_backend_tensor_set(input, values.data(), 0, ggml_nbytes(input));
    ggml_backend_tensor_set(ids, picks.data(), 0, ggml_nbytes(ids));
    is_claimed_ = was_shared_ = false;
    if (ggml_backend_graph_compute(backend_.get(), graph) != GGML_STATUS_SUCCESS || has_failed_) throw NoRoom();
    std::vector<float> results(ggml_nelements(result));
    ggml_backend_tensor_get(result, results.data(), 0, ggml_nbytes(result));
    return results;
}

// Nothing, if the card takes another kernel for so many tokens.
Trial::Outcome Trial::compare(Fusion fusion, int tokens) {
    const std::vector<float> input = draw_input(tokens), own = compute(streamed_, fusion, input);
    if (!was_shared_) return {};
    const std::vector<float> cards = compute(resident_, fusion, input);
    Outcome outcome{int64_t(own.size())};
    for (size_t i = 0; i < own.size(); ++i) outcome.differing += memcmp(&own[i], &cards[i], sizeof(float)) != 0;
    return outcome;
}

ggml_twin_comparison Trial::run() try {
    prepare();
    ggml_twin_comparison all = {};
    // The warps to a row are upstream's choice for each card and type, and the bits show it.
    for (const int warps : kWarpsToTry) {
        all.order = streams_[0].twin_order = streams_[1].twin_order = warps;
        if (compare(Fusion::None, 1).differing + compare(Fusion::None, 1).differing == 0) break;
    }
    for (int tokens = 1; tokens <= kMostTokens; ++tokens) {
        for (const Fusion fusion :
             {Fusion::None, Fusion::Bias, Fusion::SwiGlu, Fusion::GeGlu, Fusion::Clamped, Fusion::OpenAi}) {
            if (tokens > 2 && fusion > Fusion::SwiGlu) break;  // one kernel serves from two tokens on
            const Outcome outcome = compare(fusion, tokens);
            if (outcome.results == 0) return all;
            all.results += outcome.results;
            all.differing += outcome.differing;
            if (all.differing) all.tokens = 0;
        }
        if (all.differing) return all;
        all.tokens = tokens;
    }
    return all;
} catch (const NoRoom&) {
    return {};
}

}  // namespace

ggml_twin_comparison compare(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows) {
    return kernel_for(type) ? Trial(device, type, columns, rows).run() : ggml_twin_comparison{};
}

}  // namespace moe::cuda::twin
