// A batch's way from libllama into the streamer.
#include <numeric>

#include "include/server_calls.h"
#include "llama-batch.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-model.h"
#include "llama/batch_watch.h"
#include "llama/one_pass.h"

namespace moe {
namespace {

constexpr uint64_t kStuckNs = kSecond;  // a healthy read must not fail because some other client left
std::atomic<uint64_t> process_interrupts{0};
std::atomic<bool> ending{false};
thread_local int warming_up = 0;

Streamer& streamer(const ggml_expert_stream* stream) {
    return *StreamedWeights::of(stream).streamer();
}

// Ends the batch even if the graph throws.
std::string stream_batch(StreamedWeights& weights, Streamer::Batch batch, const std::function<void()>& compute) {
    weights.begin_batch(std::move(batch));
    try {
        compute();
    } catch (const Error& error) {
        weights.end_batch();
        return error.what();
    } catch (...) {
        weights.end_batch();
        throw;
    }
    return weights.end_batch();
}

std::string stream_with_workers(llama_context& context, ModelStream& stream, const Streamer::Batch& batch,
                                const std::function<void()>& compute) {
    if (std::string error = start_workers(context); !error.empty()) return error;
    if (ending && !batch.decode && batch.tokens > stream.options.settings.max_batch) return "the program is ending";
    const auto stage_of = [&](const Index& index) {
        std::vector<int> own;
        for (const Layer& layer : index.layers) own.push_back(layer.block);
        return own_part(batch.stage->stage, stream.blocks, own);
    };
    Streamer::Batch here = batch;
    if (batch.stage)
        here.stage->stage = reach_ahead(stream.streamer()->live_shape(), stage_of(stream.weights->index()));
    return stream_batch(*stream.weights, here, [&] { stream.workers->run(batch, stage_of, compute); });
}

// Null if the copy may be read with other ids than those of the split's first node.
const ggml_tensor* ids_for_copy(const llama_model& model, const ggml_tensor* copy, ggml_cgraph* split) {
    const ggml_tensor* node = ggml_graph_n_nodes(split) ? ggml_graph_node(split, 0) : nullptr;
    const bool alone =
        node && node->op == GGML_OP_MUL_MAT_ID && node->src[0] == copy && model.arch != LLM_ARCH_INKLING2_LOOP;
    return alone ? node->src[2] : nullptr;
}

void route_for_copy(ggml_expert_stream* stream, ggml_backend_t backend, const ggml_tensor* ids, int experts) {
    std::vector<int32_t> values(ids ? ggml_nbytes(ids) / sizeof(int32_t) : experts);
    std::iota(values.begin(), values.end(), 0);
    if (ids) ggml_backend_tensor_get_async(backend, ids, values.data(), 0, ggml_nbytes(ids));
    ggml_backend_synchronize(backend);
    streamer(stream).route(stream->layer, values.data(), ids ? ids->nb[1] : sizeof(int32_t), ids ? int(ids->ne[0]) : 1,
                           ids ? int(ids->ne[1]) : experts, {});
    ++streamer(stream).stats().offloaded_prompts;
}

}  // namespace

std::string start_workers(llama_context& context) try {
    const llama_model& model = context.get_model();
    if (model.moe_stream && model.moe_stream->workers)
        model.moe_stream->workers->start(context.n_batch() * kept_bytes_per_token(model));
    return "";
} catch (const std::exception& error) {
    return error.what();
}

std::string lost_worker() {
    const std::shared_ptr<Workers> workers = Workers::in_use();
    return workers ? workers->loss() : "";
}

std::string last_worker_failure() {
    const std::string failure = Link::last_failure();
    return failure.empty() ? "see the server's log" : failure;
}

bool confirm_outputs(llama_context& context) {
    if (!Workers::in_use()) return true;
    context.synchronize();
    return (ContextStream::of(context).batch_error = lost_worker()).empty();
}

bool is_warming_up() {
    return warming_up > 0;
}

ggml_status hook::run_batch(llama_context& context, const llama_ubatch& batch, ggml_abort_callback abort,
                            void* abort_data, const std::function<ggml_status()>& compute) {
    ModelStream* const stream = context.get_model().moe_stream.get();
    if (!stream || stream->options.dry) return compute();
    ContextStream& own = ContextStream::of(context);
    ggml_status status = GGML_STATUS_SUCCESS;
    if (stream->inherited()) {
        own.batch_error = "this model was loaded before a fork: load it again in the child";
    } else {
        const auto interrupts = [stream] { return process_interrupts + stream->interrupts; };
        const auto cancelled = [&, before = interrupts()](uint64_t waited) {
            return (waited > kStuckNs && interrupts() != before) || (abort && abort(abort_data));
        };
        Streamer::Batch streamed{int(batch.n_tokens), batch.token,         own.decoding,
                                 is_warming_up(),     std::ref(cancelled), &ending};
        if (own.pass && !own.pass->admit(streamed, status)) return status;
        const auto whole = [&] {
            const ggml_status computed = compute();
            ggml_backend_sched_synchronize(context.get_sched());
            return computed;
        };
        const auto run = [&] {
            status = own.pass ? own.pass->compute(whole) : whole();
            if (BatchWatch* watch = BatchWatch::current()) {
                watch->passed(context, batch, own.pass ? own.pass->from() : nullptr,
                              own.pass ? own.pass->to() : nullptr,
                              streamed.stage ? streamed.stage->tokens : streamed.tokens);
            }
        };
        own.batch_error = stream->workers ? stream_with_workers(context, *stream, streamed, run)
                                          : stream_batch(*stream->weights, streamed, run);
        const std::lock_guard lock(stream->error_mutex);
        stream->batch_error = own.batch_error;
    }
    if (!own.batch_error.empty()) {
        LLAMA_LOG_ERROR("moe-stream: %s\n", own.batch_error.c_str());
        // Never ABORTED of our own accord: the server takes that for a full KV cache, and retries.
        if (status == GGML_STATUS_SUCCESS) status = GGML_STATUS_FAILED;
    }
    if (own.pass) own.pass->finish(status);
    return status;
}

bool hook::copy_experts(const llama_model& model, ggml_backend_t backend, const ggml_tensor* weights, ggml_tensor* copy,
                        ggml_cgraph* split) {
    ggml_expert_stream* stream = ggml_expert_stream_of(weights);
    if (!stream) return false;
    const ggml_tensor* ids = ids_for_copy(model, copy, split);
    if (ids && ggml_is_empty(ids)) return true;
    if (stream->call->claim(stream, ids)) route_for_copy(stream, backend, ids, int(weights->ne[2]));

    Streamer& source = streamer(stream);
    for (int pass = 0; pass < source.passes(); ++pass) {
        source.pin(pass, stream->part);
        source.look_ahead();
        const std::vector<int32_t>& experts = source.lease().experts;
        for (size_t i = 0; i < experts.size(); ++i) {
            ggml_backend_tensor_set_async(backend, copy, source.wait(int(i), stream->part), experts[i] * weights->nb[2],
                                          weights->nb[2]);
        }
        ggml_backend_synchronize(backend);
        if (experts.empty()) ggml_backend_tensor_memset(copy, 0, 0, ggml_nbytes(copy));  // a warm-up, or a failed batch
    }
    return true;
}

}  // namespace moe

void pymoe_interrupt(void) {
    ++moe::process_interrupts;
}

void pymoe_end(void) {
    moe::ending = true;
    pymoe_interrupt();
}

void pymoe_warming_up(bool warming) {
    if ((moe::warming_up += warming ? 1 : -1) == 0)
        moe::for_each_stream([](moe::ModelStream& stream) { stream.streamer()->ready(); });
}
