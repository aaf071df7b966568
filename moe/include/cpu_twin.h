// A GPU back end may have kernels for the CPU that give its own bits: its twin. Plain C.
#pragma once

#include "ggml-backend.h"

// The types that have a kernel. The planner needs them for a machine whose back end is not here.
// clang-format off
#define GGML_TWIN_TYPES(each) \
    each(Q2_0) each(Q4_0) each(Q5_0) each(Q5_1) each(Q8_0) each(MXFP4) each(Q2_K) each(Q3_K) each(Q4_K) each(Q5_K) \
    each(Q6_K) each(IQ2_XXS) each(IQ2_XS) each(IQ2_S) each(IQ3_XXS) each(IQ3_S) each(IQ4_NL) each(IQ4_XS)
// clang-format on

struct ggml_twin_comparison {
    int64_t results, differing;  // no results: there is no such kernel, or the card had no room to try it
    int32_t tokens;              // the largest batch in which the two agree, or 0
    int32_t order;               // of the card's sums, for ggml_expert_stream
};

// Runs an expert's matmul on the device and on the CPU, in every batch size and fusion.
typedef struct ggml_twin_comparison (*ggml_backend_compare_twin_t)(ggml_backend_dev_t, enum ggml_type, int64_t columns,
                                                                   int64_t rows);
// The name under which a back end exports that function.
#define GGML_BACKEND_COMPARE_TWIN "ggml_backend_compare_twin"
