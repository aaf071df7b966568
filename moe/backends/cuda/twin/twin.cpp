#include "backends/cuda/twin/twin.h"

#include <cstring>

#include "backends/cuda/twin/kernels.h"

namespace moe::cuda::twin {
namespace {

constexpr int kRowsForAnOddOne = 4;

// Where a block's halves lie.
std::vector<size_t> scales_of(ggml_type type) {
    const size_t end = ggml_type_size(type);
    if (type == GGML_TYPE_Q2_K) return {end - 4, end - 2};
    if (type == GGML_TYPE_Q3_K || type == GGML_TYPE_Q6_K) return {end - 2};
    if (type == GGML_TYPE_Q5_1 || type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K) return {0, 2};
    return {0};
}

// Sizes that differ, so that the order of a sum shows.
uint16_t half_for(int row, uint64_t bits) {
    const uint16_t fraction = bits & 0x83ff, usual = fraction | (3 + (bits >> 16) % 4) << 10;
    const bool rarely = (bits >> 32) % 16 == 0;
    const uint16_t odd[] = {uint16_t(bits & 0x8000), fraction, uint16_t(fraction | 30 << 10),
                            uint16_t(rarely ? 0x7c00 : usual)};
    return (row + 1) % kRowsForAnOddOne ? usual : odd[row / kRowsForAnOddOne % std::size(odd)];
}

uint8_t exponent_for(int row, uint64_t bits) {
    const uint64_t usual = 112 + bits % 12,
                   odd[] = {bits % 2, bits % 12, 230 + bits % 25, (bits >> 32) % 64 ? usual : 255};
    return (row + 1) % kRowsForAnOddOne ? usual : odd[row / kRowsForAnOddOne % std::size(odd)];
}

}  // namespace

const std::vector<Variant>& variants() {
    static const std::vector<Variant> all = [] {
        std::vector<Variant> found;
#ifdef __x86_64__
        if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
        if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
            __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
            found.push_back({"AVX-512", &kAvx512Kernels});
        found.push_back({"AVX2", &kAvx2Kernels});
#endif
        return found;
    }();
    return all;
}

const Kernel* kernel_for(ggml_type type) {
    if (variants().empty()) return nullptr;
    for (const Kernel& kernel : *variants()[0].kernels) {
        if (kernel.type == type) return &kernel;
    }
    return nullptr;
}

std::vector<uint8_t> sample_weights(ggml_type type, int columns, int rows, std::mt19937_64& random) {
    const size_t row_bytes = ggml_row_size(type, columns), block_bytes = ggml_type_size(type);
    std::vector<uint8_t> weights(rows * row_bytes + sizeof(uint64_t));
    for (size_t at = 0; at < rows * row_bytes; at += sizeof(uint64_t)) {
        const uint64_t bits = random();
        memcpy(&weights[at], &bits, sizeof bits);
    }
    weights.resize(rows * row_bytes);
    const std::vector<size_t> scales = scales_of(type);
    for (size_t block = 0; block < weights.size(); block += block_bytes) {
        const int row = int(block / row_bytes);
        if (type == GGML_TYPE_MXFP4) {
            weights[block] = exponent_for(row, random());
            continue;
        }
        for (const size_t at : scales) {
            const uint16_t half = half_for(row, random());
            memcpy(&weights[block + at], &half, sizeof half);
        }
    }
    return weights;
}

}  // namespace moe::cuda::twin
