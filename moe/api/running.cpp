// pymoe.h: loading and running.
#include "api/guarded.h"
#include "llama-context.h"
#include "llama-model.h"
#include "llama/json.h"
#include "llama/load_options.h"
#include "llama/model_stream.h"

using namespace moe;

namespace {

Streamer* streamer_of(const llama_model* model) {
    return model->moe_stream ? model->moe_stream->streamer() : nullptr;
}

}  // namespace

const char* pymoe_error(void) {
    return last_error.c_str();
}

void pymoe_use_variables(const char* const* variables) {
    LoadOptions& options = load_options();
    options.given.reset();
    options.refusal = nullptr;
    try {
        if (variables) options.given = parse_settings(variables_from(variables));
    } catch (const Error&) {
        options.refusal = std::current_exception();
    }
}

void pymoe_expect(const llama_context_params* context) {
    load_options().context = context ? std::optional(*context) : std::nullopt;
}

void pymoe_expect_server(pymoe_server* server) {
    load_options().server = server;
}

void pymoe_expect_decode(llama_context* context, bool decoding) {
    ContextStream::of(*context).decoding = decoding;
}

const char* pymoe_stats(const llama_model* model) {
    return guarded([&] { return streamer_of(model) ? text_of(model->moe_stream->report()) : ""; });
}

const char* pymoe_context_error(const llama_context* context) {
    return guarded([&] { return context->moe_stream ? context->moe_stream->batch_error : ""; });
}

const char* pymoe_batch_error(const llama_model* model) {
    return guarded([&] {
        if (!streamer_of(model)) return std::string();
        const std::lock_guard lock(model->moe_stream->error_mutex);
        return model->moe_stream->batch_error;
    });
}

const char* pymoe_trace_error(const llama_model* model) {
    return guarded([&] { return streamer_of(model) ? streamer_of(model)->trace_error() : ""; });
}

const char* pymoe_metrics(void) {
    return guarded([] {
        std::string text;
        for_each_stream([&](ModelStream& stream) { text = text.empty() ? stream.report().prometheus() : text; });
        return text;
    });
}

void pymoe_interrupt_model(const llama_model* model) {
    if (model && model->moe_stream) ++model->moe_stream->interrupts;
}
