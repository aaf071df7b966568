// pymoe.h: loading and running.
#include "bind/api/caller.h"
#include "bind/api/guarded.h"
#include "bind/llama/calls.h"
#include "bind/llama/model_stream.h"
#include "engine/base/json.h"
#include "llama-context.h"
#include "llama-model.h"
#include "platform/platform.h"

using namespace moe;

namespace {

thread_local struct {
    std::optional<Settings> settings;
    std::exception_ptr refusal;  // why its variables could not be parsed
    std::optional<llama_context_params> context;
} caller;

Streamer* streamer_of(const llama_model* model) {
    return model->moe_stream ? model->moe_stream->streamer() : nullptr;
}

}  // namespace

LoadOptions moe::callers_options() {
    if (caller.refusal) std::rethrow_exception(caller.refusal);
    LoadOptions options;
    options.settings = caller.settings ? *caller.settings : parse_settings(process_variables());
    options.from_environment = !caller.settings;
    options.context = caller.context;
    return options;
}

const char* pymoe_error(void) {
    return last_error().c_str();
}

void pymoe_use_variables(const char* const* variables) {
    caller.settings.reset();
    caller.refusal = nullptr;
    try {
        if (variables) caller.settings = parse_settings(variables_from(variables));
    } catch (const Error&) {
        caller.refusal = std::current_exception();
    }
}

void pymoe_expect(const llama_context_params* context) {
    caller.context = context ? std::optional(*context) : std::nullopt;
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
