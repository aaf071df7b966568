// The CPU's twin of CUDA's kernels, by itself.
//   twin record DEVICE        prints a card's answers to seeded weights and inputs
//   twin check FILE [WARPS]   holds each of this CPU's variants to such answers, and prints how many differ
//   twin speed LIBRARY        times one core against that libggml-cpu's kernels, on weights that no cache holds
#include "backends/cuda/twin/twin.h"

#include <dlfcn.h>

#include <algorithm>
#include <chrono>
#include <cinttypes>
#include <cmath>
#include <cstring>
#include <fstream>
#include <sstream>

#include "ggml-cpp.h"
#include "ggml-cpu.h"

using namespace moe::cuda::twin;

namespace {

constexpr int kRows = 16;
constexpr int kWarpsForOneToken = 4;  // on every card since the RTX 30 series. Several tokens get one each

struct Case {
    ggml_type type;
    int columns, tokens;

    std::vector<uint8_t> weights;
    std::vector<float> values;
    std::vector<int8_t> quants;
    std::vector<uint16_t> halves;

    Case(ggml_type the_type, int the_columns, int the_tokens, int rows = kRows)
        : type(the_type), columns(the_columns), tokens(the_tokens) {
        std::mt19937_64 random(type << 20 | columns << 4 | tokens);
        weights = sample_weights(type, columns, rows, random);
        while (values.size() < size_t(columns) * tokens) add_block(random);
    }

    // Values whose quantization no approximation can change.
    void add_block(std::mt19937_64& random) {
        const bool is_zero = random() % 16 == 0;
        const uint16_t scale = is_zero ? 0 : 0x1400 + random() % 0x1400;
        int8_t block[kInputBlock];
        int sum = 0;
        for (int8_t& quant : block) sum += quant = is_zero ? 0 : &quant == block ? 127 : int(random() % 255) - 127;
        const float total = ggml_fp16_to_fp32(scale) * sum;
        if (ggml_fp32_to_fp16(total * (1 - 1e-6f)) != ggml_fp32_to_fp16(total * (1 + 1e-6f))) return;
        for (const int8_t quant : block) values.push_back(ggml_fp16_to_fp32(scale) * quants.emplace_back(quant));
        halves.insert(halves.end(), {scale, ggml_fp32_to_fp16(total)});
    }

    std::vector<Line> arranged(const Kernel& kernel, int token) const {
        std::vector<Line> lines(kernel.lines(columns));
        kernel.arrange({&quants[token * columns], &halves[2 * token * columns / kInputBlock]}, columns, lines.data());
        return lines;
    }
};

void record(ggml_backend_t card, const Case& one) {
    const ggml_context_ptr context(ggml_init({1 << 20, nullptr, true}));
    ggml_context* const c = context.get();
    ggml_tensor *weights = ggml_new_tensor_3d(c, one.type, one.columns, kRows, 1),
                *input = ggml_new_tensor_3d(c, GGML_TYPE_F32, one.columns, 1, one.tokens),
                *ids = ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, one.tokens),
                *result = ggml_mul_mat_id(c, weights, input, ids);
    ggml_cgraph* const graph = ggml_new_graph(c);
    ggml_build_forward_expand(graph, result);
    const ggml_backend_buffer_ptr buffer(ggml_backend_alloc_ctx_tensors(c, card));
    ggml_backend_buffer_clear(buffer.get(), 0);
    ggml_backend_tensor_set(weights, one.weights.data(), 0, ggml_nbytes(weights));
    ggml_backend_tensor_set(input, one.values.data(), 0, ggml_nbytes(input));
    GGML_ASSERT(ggml_backend_graph_compute(card, graph) == GGML_STATUS_SUCCESS);
    std::vector<uint32_t> bits(ggml_nelements(result));
    ggml_backend_tensor_get(result, bits.data(), 0, ggml_nbytes(result));
    printf("%s %d %d", ggml_type_name(one.type), one.columns, one.tokens);
    for (const uint32_t each : bits) printf(" %08" PRIx32, each);
    printf("\n");
}

void record(const char* device) {
    const ggml_backend_ptr card(ggml_backend_init_by_name(device, nullptr));
    GGML_ASSERT(card);
    printf("# Answers 1, from %s\n", ggml_backend_dev_description(ggml_backend_get_device(card.get())));
    for (const Kernel& kernel : *variants()[0].kernels) {
        const bool is_small = ggml_blck_size(kernel.type) < 256;
        for (const int columns : {is_small ? 64 : 256, is_small ? 640 : 768, is_small ? 2880 : 2304, 9472}) {
            for (const int tokens : {1, 2}) record(card.get(), {kernel.type, columns, tokens});
        }
        record(card.get(), {kernel.type, 2048, 5});
    }
}

void check(const char* path, const Variant& variant, const Kernel& kernel, int warps_for_one_token) {
    std::ifstream file(path);
    int results = 0, differing = 0;
    for (std::string line, name; std::getline(file, line);) {
        std::istringstream fields(line);
        int columns, tokens;
        if (!(fields >> name >> columns >> tokens) || name != ggml_type_name(kernel.type)) continue;
        const Case one(kernel.type, columns, tokens);
        for (int token = 0; token < tokens; ++token) {
            float sums[kRows];
            kernel.multiply(one.weights.data(), columns, kRows, one.arranged(kernel, token).data(),
                            tokens == 1 ? warps_for_one_token : 1, sums);
            for (const float sum : sums) {
                uint32_t expected;
                GGML_ASSERT(fields >> std::hex >> expected);
                ++results;
                differing += memcmp(&sum, &expected, sizeof sum) != 0;
            }
        }
    }
    printf("%s %s %d %d\n", variant.name, ggml_type_name(kernel.type), results, differing);
}

template <class Run>
double rate_of(size_t bytes, Run run) {
    const auto start = std::chrono::steady_clock::now();
    run();
    return bytes / std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / 1e9;
}

// In interleaved rounds.
void time_it(const Variant& variant, const Kernel& kernel, int columns, decltype(ggml_get_type_traits_cpu)* traits_of) {
    constexpr int kMatrixRows = 768, kRounds = 5;
    Case one(kernel.type, columns, 1, 3);  // ordinary rows only
    const size_t row_bytes = ggml_row_size(kernel.type, columns), matrix = kMatrixRows * row_bytes;
    std::vector<uint8_t> weights((size_t(256) << 20) / matrix * matrix);
    for (size_t at = 0; at < weights.size(); at += one.weights.size())
        std::copy(one.weights.begin(), one.weights.end(), &weights[at]);
    const ggml_type_traits_cpu* const upstream = traits_of(kernel.type);
    std::vector<uint8_t> quantized(ggml_row_size(upstream->vec_dot_type, columns));
    traits_of(upstream->vec_dot_type)->from_float(one.values.data(), quantized.data(), columns);
    const std::vector<Line> arranged = one.arranged(kernel, 0);
    float sums[kMatrixRows];
    std::vector<std::pair<double, double>> ratios;
    for (int round = 0; round < kRounds; ++round) {
        const double own = rate_of(weights.size(), [&] {
            for (size_t at = 0; at < weights.size(); at += matrix)
                kernel.multiply(&weights[at], columns, kMatrixRows, arranged.data(), kWarpsForOneToken, sums);
        });
        const double other = rate_of(weights.size(), [&] {
            for (size_t at = 0; at < weights.size(); at += row_bytes)
                upstream->vec_dot(columns, sums, 0, &weights[at], 0, quantized.data(), 0, 1);
        });
        ratios.emplace_back(own / other, own);
    }
    std::sort(ratios.begin(), ratios.end());
    printf("%-7s %-7s %4d columns: %4.1f GB/s, %.2f (%.2f to %.2f) of upstream's\n", variant.name,
           ggml_type_name(kernel.type), columns, ratios[kRounds / 2].second, ratios[kRounds / 2].first, ratios[0].first,
           ratios.back().first);
}

}  // namespace

int main(int count, char** arguments) {
    const std::string command = count > 1 ? arguments[1] : "";
    GGML_ASSERT(count > 2 && (command == "record" || command == "check" || command == "speed"));
    if (command == "record") return ggml_backend_load_all(), record(arguments[2]), 0;
    void* const library = command == "speed" ? dlopen(arguments[2], RTLD_NOW) : nullptr;
    GGML_ASSERT(library || command == "check");
    if (library) reinterpret_cast<decltype(ggml_cpu_init)*>(dlsym(library, "ggml_cpu_init"))();
    for (const Variant& variant : variants()) {
        for (const Kernel& kernel : *variant.kernels) {
            if (!library) check(arguments[2], variant, kernel, count > 3 ? atoi(arguments[3]) : kWarpsForOneToken);
            for (const int columns : {768, 2304}) {
                if (library)
                    time_it(variant, kernel, columns,
                            reinterpret_cast<decltype(ggml_get_type_traits_cpu)*>(
                                dlsym(library, "ggml_get_type_traits_cpu")));
            }
        }
    }
}
