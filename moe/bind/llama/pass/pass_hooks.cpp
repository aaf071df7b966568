// Which batches take one pass.
#include "bind/llama/pass/batch_watch.h"
#include "bind/llama/pass/one_pass.h"
#include "llama-context.h"
#include "llama-model.h"

namespace moe {
namespace {

bool would_gain(const ModelStream& stream) {
    const OnePassMode mode = stream.options.settings.one_pass;
    const bool lacks_slots = stream.weights->layout().slots() < stream.weights->index().total_experts() ||
                             (stream.workers && stream.workers->lack_slots());
    return mode == OnePassMode::Always || (mode == OnePassMode::On && lacks_slots);
}

// Null if there is none.
const char* obstacle(const llama_context& context, const ModelStream& stream) {
    const Settings& settings = stream.options.settings;
    if (!settings.trace.empty()) return "ONEBIT_MOE_TRACE records whole graphs";
    if (context.get_cparams().cb_eval) return "an eval callback sees whole graphs";
    if (stream.passes_are_off) return "a graph's tensors once moved";
    const bool decodes = int64_t(context.n_ubatch()) <= settings.max_batch && settings.one_pass != OnePassMode::Always;
    return decodes ? "--ubatch-size is no more than ONEBIT_MOE_MAX_BATCH" : nullptr;
}

OnePass* pass_of(llama_context& context) {
    return context.moe_stream ? context.moe_stream->pass : nullptr;
}

bool takes_one_pass(llama_context& context, uint32_t tokens, bool has_samplers) {
    ModelStream* stream = context.get_model().moe_stream.get();
    if (!stream || !stream->streamer() || stream->is_aside) return false;
    if (stream->table) stream->table->forget_rows();
    if (!start_workers(context).empty()) return false;  // the batch will say why
    const ContextStream& own = ContextStream::of(context);
    const uint32_t first = std::min(context.n_ubatch(), own.watch ? own.watch->until_first_break() : tokens);
    const bool has_parts = tokens > first || (own.watch && own.watch->has_guests());
    const bool forced = stream->options.settings.one_pass == OnePassMode::Always;
    if (!has_parts || own.warming_up || !would_gain(*stream) || (own.decoding && !forced)) return false;
    const char* reason =
        has_samplers ? "a backend sampler draws each time that a graph's inputs are set" : obstacle(context, *stream);
    if (reason) note_rereading(*stream, reason);
    return !reason;
}

// The pass ends first.
struct Held {
    std::shared_ptr<void> watched;
    std::optional<OnePass> pass;
};

}  // namespace

bool passes_once(const llama_context& context) {
    const ModelStream* stream = context.get_model().moe_stream.get();
    return stream && stream->streamer() && would_gain(*stream) && !obstacle(context, *stream);
}

std::shared_ptr<void> hook::start_pass(llama_context& context, llama_memory_context_i& memory, uint32_t tokens,
                                       bool has_samplers, Process process) {
    const auto held = std::make_shared<Held>();
    if (BatchWatch* watch = watch_of(context)) held->watched = watch->begin(context, memory, tokens);
    if (takes_one_pass(context, tokens, has_samplers)) held->pass.emplace(context, memory, std::move(process));
    return held;
}

void hook::run_ahead(llama_context& context) {
    if (BatchWatch* watch = watch_of(context)) watch->offer_aside(context);
    if (OnePass* pass = pass_of(context)) pass->run_ahead();
}

bool hook::run_again(llama_context& context, const llama_ubatch& batch, ggml_status& status) {
    return pass_of(context) && pass_of(context)->run_again(batch, status);
}

void hook::graph_allocated(llama_context& context) {
    if (OnePass* pass = pass_of(context)) pass->allocated();
}

}  // namespace moe
