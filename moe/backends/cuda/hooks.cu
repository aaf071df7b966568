// Joins upstream's graphs and matmuls to the hand-over. Compiled into the CUDA back end.
#include <cstring>
#include <map>
#include <mutex>

#include "backends/cuda/handover.h"
#include "backends/cuda/hooks.h"
#include "backends/cuda/real_card.h"
#include "backends/cuda/table.h"
#include "backends/cuda/twin/compare.h"
#include "ggml-impl.h"
#include "graph.cuh"
#include "include/ballast.h"
#include "mmq-few.cuh"
#include "mmvq.cuh"

using moe::cuda::Handover;

namespace {

struct Streaming {
    explicit Streaming(ggml_backend_cuda_context& context) : handover(moe::cuda::open_card(context)) {}

    // A fusion names the weights, and not their node.
    const ggml_tensor* node_of(const ggml_tensor* weights, const ggml_tensor* input) {
        for (int i = 0; i < graph->n_nodes; ++i) {
            const int index = (last_found + i) % graph->n_nodes;
            const ggml_tensor* node = graph->nodes[index];
            if (node->op != GGML_OP_MUL_MAT_ID || node->src[0] != weights || node->src[1] != input) continue;
            last_found = index;
            return node;
        }
        GGML_ABORT("no node multiplies by %s", weights->name);
    }

    Handover handover;
    Handover::Capture capture;
    const ggml_cgraph* graph = nullptr;
    int last_found = 0;
};

// A member of the context would mean a patch to the header that every kernel includes.
struct Contexts {
    std::mutex mutex;
    std::map<const ggml_backend_cuda_context*, Streaming> streaming;
};
Contexts& contexts() {
    static Contexts* const all = new Contexts;  // the runtime may be gone by the time that statics are destroyed
    return *all;
}

Streaming& streaming_of(ggml_backend_cuda_context& context) {
    const std::lock_guard lock(contexts().mutex);
    return contexts().streaming.try_emplace(&context, context).first->second;
}

// As ggml_cuda_mul_mat_id() decides it.
bool takes_mmvq(const ggml_backend_cuda_context& context, const ggml_tensor* node) {
    const ggml_tensor* const weights = node->src[0];
    const int cc = ggml_cuda_info().devices[context.device].cc;
    return ggml_is_quantized(weights->type) && node->ne[2] <= get_mmvq_mmid_max_batch(weights->type, cc) &&
           !ggml_cuda_should_use_mmq_few(weights, node->src[1], node->src[2], cc);
}

// Only NVFP4 has its scales fused, and it has no twin.
moe::cuda::Epilogue epilogue_of(const ggml_cuda_mm_fusion_args_host* fusion, int64_t tokens) {
    if (!fusion || !(fusion->gate || fusion->x_bias)) return {};
    const auto floats = [](const ggml_tensor* tensor) {
        return tensor ? static_cast<const float*>(tensor->data) : nullptr;
    };
    return {floats(fusion->x_bias), floats(fusion->gate_bias), tokens == 1 ? 0.f : -0.f,
            fusion->gate ? fusion->glu_op : 0, fusion->glu_limit};
}

#ifdef USE_CUDA_GRAPH
// False if nothing has been captured since the last cut, and then it ends the capture itself.
bool has_captured(cudaStream_t stream) {
    cudaStreamCaptureStatus status;
    size_t last_nodes = 0;
    CUDA_CHECK(cudaStreamGetCaptureInfo(stream, &status, nullptr, nullptr, nullptr, nullptr, &last_nodes));
    if (last_nodes > 0) return true;
    cudaGraph_t empty = nullptr;
    CUDA_CHECK(cudaStreamEndCapture(stream, &empty));
    CUDA_CHECK(cudaGraphDestroy(empty));
    return false;
}

Handover::Script& script_of(const ggml_cuda_graph& graph) {
    return *static_cast<Handover::Script*>(graph.handover_script.get());
}
#endif

}  // namespace

ggml_cuda_stream_scope::ggml_cuda_stream_scope(ggml_backend_cuda_context& context, const ggml_cgraph* graph,
                                               ggml_cuda_graph* captured, [[maybe_unused]] const size_t& chunks,
                                               [[maybe_unused]] std::function<void()> launch)
    : context_(context) {
    Streaming& streaming = streaming_of(context);
    streaming.graph = graph;
#ifdef USE_CUDA_GRAPH
    if (captured) {
        captured->handover_script = std::make_shared<Handover::Script>();
        streaming.capture = {
            &script_of(*captured), [&chunks] { return chunks; },
            [&context, launch = std::move(launch)] {
                if (has_captured(context.stream())) launch();
            },
            [&context] { CUDA_CHECK(cudaStreamBeginCapture(context.stream(), cudaStreamCaptureModeRelaxed)); }};
    }
#endif
    streaming.handover.begin(captured ? &streaming.capture : nullptr);
}

ggml_cuda_stream_scope::~ggml_cuda_stream_scope() {
    streaming_of(context_).handover.end();
}

#ifdef USE_CUDA_GRAPH
void ggml_cuda_stream_scope::replay(const ggml_cuda_graph& graph) {
    streaming_of(context_).handover.replay(script_of(graph), graph.instances.size(), [&](size_t chunk) {
        CUDA_CHECK(cudaGraphLaunch(graph.instances[chunk], context_.stream()));
    });
}

bool ggml_cuda_stream_may_capture(const ggml_tensor* node) {
    return Handover::may_capture(node);
}

bool ggml_cuda_stream_is_outdated(const ggml_cuda_graph& graph) {
    return Handover::is_outdated(script_of(graph));
}
#endif

bool ggml_cuda_stream_matmul(ggml_cuda_matmul* matmul, ggml_backend_cuda_context& context, const ggml_tensor* weights,
                             const ggml_tensor* input, const ggml_tensor* ids, ggml_tensor* result,
                             const ggml_cuda_mm_fusion_args_host* fusion) {
    if (!ggml_expert_stream_of(weights)) return false;
    Streaming& streaming = streaming_of(context);
    streaming.handover.multiply(
        streaming.node_of(weights, input), fusion ? fusion->gate : nullptr, result,
        [&](const ggml_tensor* placed, const ggml_tensor* gate, ggml_tensor* into) {
            auto fused = fusion ? *fusion : ggml_cuda_mm_fusion_args_host();
            fused.gate = gate;
            matmul(context, placed, input, ids, into, fusion ? &fused : nullptr);
        },
        matmul == ggml_cuda_mul_mat_vec_q ? std::optional(epilogue_of(fusion, result->ne[2])) : std::nullopt);
    return true;
}

bool ggml_cuda_stream_mul_mat_id(void (*matmul)(ggml_backend_cuda_context&, ggml_tensor*),
                                 ggml_backend_cuda_context& context, ggml_tensor* node) {
    if (!ggml_expert_stream_of(node->src[0])) return false;
    streaming_of(context).handover.multiply(
        node, nullptr, node,
        [&](const ggml_tensor* placed, const ggml_tensor*, ggml_tensor* into) {
            ggml_tensor weights = *placed, moved = *into;
            moved.src[0] = &weights;
            matmul(context, &moved);
        },
        takes_mmvq(context, node) ? std::optional(moe::cuda::Epilogue()) : std::nullopt);
    return true;
}

char* ggml_cuda_stream_weights_for(ggml_backend_cuda_context& context, const ggml_tensor* weights, int expert) {
    return streaming_of(context).handover.weights_for(static_cast<char*>(weights->data), expert);
}

bool ggml_cuda_stream_supports(const ggml_tensor* custom) {
    return ggml_expert_stream_of(custom) != nullptr;
}

void ggml_cuda_stream_choose(ggml_backend_cuda_context& context, ggml_tensor* node) {
    streaming_of(context).handover.choose(node);
}

bool ggml_cuda_stream_make_room(int card, size_t bytes) {
    return moe::cuda::make_room(card, bytes);
}

void ggml_cuda_stream_may_allocate(ggml_backend_cuda_context& context) {
    moe::cuda::make_room_for_driver(context);
}

void ggml_cuda_stream_close(ggml_backend_cuda_context& context) {
    moe::cuda::release_held(context);
    const std::lock_guard lock(contexts().mutex);
    contexts().streaming.erase(&context);
}

void* ggml_cuda_stream_export(const char* name) {
    if (strcmp(name, GGML_BACKEND_COPY_CALLS) == 0) return const_cast<ggml_copy_calls*>(&moe::cuda::kCopyCalls);
    if (strcmp(name, GGML_BACKEND_SPARSE_CALLS) == 0) return const_cast<ggml_sparse_calls*>(&moe::cuda::kSparseCalls);
    if (strcmp(name, GGML_BACKEND_COMPARE_TWIN) == 0) return reinterpret_cast<void*>(moe::cuda::twin::compare);
    if (strcmp(name, GGML_BACKEND_KERNEL_COPY) == 0) return reinterpret_cast<void*>(moe::cuda::kernel_copy);
    if (strcmp(name, GGML_BACKEND_HOLD) == 0) return reinterpret_cast<void*>(moe::cuda::hold);
    return strcmp(name, GGML_BACKEND_DEVICE_TRAITS) == 0 ? reinterpret_cast<void*>(moe::cuda::traits) : nullptr;
}
