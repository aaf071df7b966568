// What the patched ggml-cuda.cu calls.
#pragma once

#include <functional>

#include "backends/cuda/kernel_hooks.h"
#include "ggml-backend.h"

struct ggml_cuda_graph;

// Lives for as long as a graph is being run, captured or replayed.
class ggml_cuda_stream_scope {
public:
    // `captured` is null unless the graph is being captured. Then `launch` ends a chunk and launches it.
    ggml_cuda_stream_scope(ggml_backend_cuda_context&, const ggml_cgraph*, ggml_cuda_graph* captured = nullptr,
                           const size_t& chunks = 0, std::function<void()> launch = {});
    ~ggml_cuda_stream_scope();

    // Launches the chunks, and serves between them.
    void replay(const ggml_cuda_graph&);

private:
    ggml_backend_cuda_context& context_;
};

bool ggml_cuda_stream_may_capture(const ggml_tensor* node);
bool ggml_cuda_stream_is_outdated(const ggml_cuda_graph&);

// As ggml_cuda_stream_matmul, for a node that is not fused.
bool ggml_cuda_stream_mul_mat_id(void (*matmul)(ggml_backend_cuda_context&, ggml_tensor*), ggml_backend_cuda_context&,
                                 ggml_tensor* node);
// The same for the loop over cuBLAS, which finds each expert on the host.
char* ggml_cuda_stream_weights_for(ggml_backend_cuda_context&, const ggml_tensor* weights, int expert);

// The substituting top-k.
bool ggml_cuda_stream_supports(const ggml_tensor* custom);
void ggml_cuda_stream_choose(ggml_backend_cuda_context&, ggml_tensor* node);

// include/ballast.h: before an allocation on that card, and before a graph that is not a replay.
bool ggml_cuda_stream_make_room(int card, size_t bytes);
void ggml_cuda_stream_may_allocate(ggml_backend_cuda_context&);

void ggml_cuda_stream_close(ggml_backend_cuda_context&);
// What a header in include/ describes, by its exported name, or null.
void* ggml_cuda_stream_export(const char* name);
