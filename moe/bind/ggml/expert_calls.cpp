// include/expert_stream.h's calls: a backend's way into the streamer.
#include "bind/ggml/streamed_weights.h"

namespace moe {
namespace {

Streamer& streamer(ggml_expert_stream* stream) {
    return *StreamedWeights::of(stream).streamer();
}

bool claim(ggml_expert_stream* stream, const ggml_tensor* ids) {
    return StreamedWeights::of(stream).claim(stream->layer, ids);
}

const ggml_tensor* input(ggml_expert_stream* stream, const ggml_tensor* node) {
    if (!streamer(stream).wants_input(stream->layer)) return nullptr;
    StreamedWeights::Routing& routing = StreamedWeights::of(stream).routing(stream->layer);
    const bool matmul = node->op == GGML_OP_MUL_MAT_ID;
    const ggml_tensor* tensor = node->src[!matmul ? 2 : routing.tapped ? 3 : 1];
    const int64_t tokens = node->ne[matmul ? 2 : 1];
    if (!tensor || tensor->type != GGML_TYPE_F32 || !ggml_is_contiguous(tensor)) return nullptr;
    routing.input_width = int(ggml_nelements(tensor) / tokens);
    return tensor;
}

void route(ggml_expert_stream* stream, const ggml_expert_route* given, int32_t* chosen) {
    const StreamedWeights::Routing& routing = StreamedWeights::of(stream).routing(stream->layer);
    const Streamer::Input values{given->input, size_t(routing.input_width) * given->tokens};
    streamer(stream).stats().gpu_wait_ns += given->waited_ns;
    if (given->ids)
        return streamer(stream).route(stream->layer, given->ids, given->ids_stride, given->top_k, given->tokens, values,
                                      given->cpu_helps);
    streamer(stream).choose(stream->layer, {given->scores, given->probabilities, routing.logits}, given->top_k,
                            given->tokens, values, chosen, given->cpu_helps);
}

void choose_on_cpu(ggml_tensor* node, int thread, int, void*) {
    if (thread != 0) return;
    ggml_expert_stream* stream = ggml_expert_stream_of(node);
    const auto floats = [](const ggml_tensor* tensor) {
        return tensor ? static_cast<const float*>(tensor->data) : nullptr;
    };
    const ggml_expert_route scores = {
        int32_t(node->ne[0]), int32_t(node->ne[1]),        nullptr, 0,    floats(node->src[0]),
        floats(node->src[1]), floats(input(stream, node)), 0,       false};
    claim(stream, node);
    route(stream, &scores, static_cast<int32_t*>(node->data));
}

}  // namespace

const ggml_expert_calls kExpertCalls = {
    claim,
    input,
    route,
    [](ggml_expert_stream* s) -> int32_t { return streamer(s).passes(); },
    [](ggml_expert_stream* s) { streamer(s).look_ahead(); },
    [](ggml_expert_stream* s, int32_t pass) { return streamer(s).pin(pass, s->part); },
    [](ggml_expert_stream* s, int32_t* count) {
        *count = int32_t(streamer(s).lease().experts.size());
        return streamer(s).lease().experts.data();
    },
    [](ggml_expert_stream* s, int32_t position) -> const void* { return streamer(s).wait(position, s->part); },
    [](ggml_expert_stream* s) { return streamer(s).home(s->layer); },
    [](ggml_expert_stream* s, const ggml_tensor* ids) -> int32_t {
        return streamer(s).skip_route(s->layer, int(ids->ne[0]));
    },
    [](ggml_expert_stream* s, int32_t pass, int32_t parts, int32_t* slots) {
        return streamer(s).remap(pass, s->part, parts, slots);
    },
    [](ggml_expert_stream* s) { return streamer(s).stalls(s->layer); },
    [](ggml_expert_stream* s, const char* message) { streamer(s).fail(message); },
    [](ggml_expert_stream* s, int32_t first, int32_t end, int32_t* count) {
        const std::vector<int32_t>& experts = streamer(s).cpu_share({first, end});
        *count = int32_t(experts.size());
        return experts.data();
    },
    [](ggml_expert_stream* s, ggml_expert_tile tile, void* context) { streamer(s).start_cpu_share({tile, context}); },
    [](ggml_expert_stream* s) { return streamer(s).finish_cpu_share(); },
};

ggml_tensor* build_choice(ggml_context* context, const ggml_expert_stream* experts, int64_t top_k,
                          ggml_tensor* selection, ggml_tensor* probabilities, ggml_tensor* input) {
    const auto packed = [&](ggml_tensor* t) { return ggml_is_contiguous(t) ? t : ggml_cont(context, t); };
    ggml_tensor* sources[] = {packed(selection), packed(probabilities), input};
    ggml_tensor* ids =
        ggml_custom_4d(context, GGML_TYPE_I32, top_k, selection->ne[1], 1, 1, sources, 3, choose_on_cpu, 1, nullptr);
    ggml_expert_stream_attach(ids, experts);
    return ids;
}

}  // namespace moe
