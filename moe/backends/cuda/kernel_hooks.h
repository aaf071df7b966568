// What upstream's matmuls call. They take minutes to compile, so this stays apart from hooks.h.
#pragma once

#include "backends/cuda/table.h"

struct ggml_backend_cuda_context;
struct ggml_cuda_mm_fusion_args_host;
struct ggml_tensor;

using ggml_cuda_matmul = void(ggml_backend_cuda_context&, const ggml_tensor* weights, const ggml_tensor* input,
                              const ggml_tensor* ids, ggml_tensor* result, const ggml_cuda_mm_fusion_args_host*);

// If the weights are streamed, hands over, calls `matmul` with a table for them, and returns true. Upstream has chosen
// its fusion by now.
bool ggml_cuda_stream_matmul(ggml_cuda_matmul* matmul, ggml_backend_cuda_context&, const ggml_tensor* weights,
                             const ggml_tensor* input, const ggml_tensor* ids, ggml_tensor* result,
                             const ggml_cuda_mm_fusion_args_host*);
