// The twin of CUDA's matmul for a few tokens (upstream's mmvq.cu): kernels for the CPU that give the card's bits.
//
// A CUDA thread is a SIMD lane. Its integer sums are exact anywhere, so only the floats need the card's order: each
// thread's blocks, then the warps in turn, then a butterfly. What the card only approximates, a division or exp, stays
// there: it quantizes the input, and applies the gate.
#pragma once

#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include "ggml.h"

namespace moe::cuda::twin {

constexpr int kMostTokens = 8, kMostWarps = 8;
// An input is quantized in blocks of this many, each with two halves: its scale, and its sum.
constexpr int kInputBlock = 32;
struct Input {
    const int8_t* quants;
    const uint16_t* halves;
};

// An arranged input is an array of these.
struct alignas(64) Line {
    char bytes[64];
};

struct Kernel {
    ggml_type type;
    size_t (*lines)(int columns);
    // Puts each value in the lane that will need it.
    void (*arrange)(Input input, int columns, Line* arranged);
    // `warps` is how many of the card's share a row: a power of two.
    void (*multiply)(const uint8_t* weights, int columns, int rows, const Line* arranged, int warps, float* sums);
};
using Kernels = std::array<Kernel, 18>;

// Those that this CPU can run, the fastest first. Each has every type.
struct Variant {
    const char* name;
    const Kernels* kernels;
};
const std::vector<Variant>& variants();
// Null if there is none.
const Kernel* kernel_for(ggml_type type);

// Random weights, for a type that has a kernel. Most rows are ordinary, and in every fourth the scales are zero,
// denormal, huge or infinite.
std::vector<uint8_t> sample_weights(ggml_type type, int columns, int rows, std::mt19937_64& random);

}  // namespace moe::cuda::twin
