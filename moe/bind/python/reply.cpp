#include "bind/python/reply.h"

#include "log.h"
#include "server-schema.h"

namespace moe {
namespace {

common_sampler_ptr start_sampler(const llama_model& model, common_params_sampling& params) try {
    return common_sampler_ptr(common_sampler_init(&model, params));
} catch (const std::exception& error) {
    common_log_flush(common_log_main());
    if (typeid(error) != typeid(std::exception)) throw;  // upstream rethrows this one without its text
    throw std::runtime_error("the reply's grammar does not fit the way that this model tokenizes its chat template");
}

}  // namespace

server_chat_params chat_format_of(const llama_model& model) {
    server_chat_params format{};
    format.use_jinja = format.prefill_assistant = true;
    format.reasoning_format = COMMON_REASONING_FORMAT_DEEPSEEK;
    format.chat_template_kwargs = {{"preserve_reasoning", "true"}};  // which upstream adds as it parses its flags
    format.tmpls = common_chat_templates_init(&model, "");
    format.enable_thinking = common_chat_templates_support_enable_thinking(format.tmpls.get());
    return format;
}

json open_chat(const llama_model& model, const server_chat_params& format, json request, common_chat_session& session) {
    std::vector<raw_buffer> media;
    return oaicompat_chat_params_parse(llama_model_get_vocab(&model), request, format, media, session);
}

Reply::Reply(const llama_model& model, const server_chat_params* format, json request)
    : vocabulary_(llama_model_get_vocab(&model)) {
    if (format) request = open_chat(model, *format, request, session_);
    task_params params = server_schema::eval_llama_cmpl_schema(vocabulary_, common_params(), {}, request);
    session_.apply_sampling(params.sampling);
    sampler_ = start_sampler(model, params.sampling);
    shown_ = params.sampling.preserved_tokens;
    stops_ = params.antiprompt;
    stops_.insert(stops_.end(), session_.additional_stops().begin(), session_.additional_stops().end());
}

void Reply::accept_prompt(const llama_tokens& tokens) {
    for (const llama_token token : tokens) common_sampler_accept(sampler_.get(), token, false);
}

llama_token Reply::sample(llama_context& context) {
    const llama_token token = common_sampler_sample(sampler_.get(), &context, -1);
    common_sampler_accept(sampler_.get(), token, true);
    return token;
}

bool Reply::add(llama_token token) {
    held_.append(common_token_to_piece(vocabulary_, token, shown_.count(token) > 0), token);
    size_t end = std::string::npos, certain = validate_utf8(held_.text);
    for (const std::string& stop : stops_) {
        end = std::min(end, held_.text.find(stop));
        certain = std::min(certain, string_find_partial_stop(held_.text, stop));
    }
    if (end != std::string::npos) {
        held_.truncate(end);
        return false;
    }
    session_.feed(held_.substr(0, certain));
    held_ = held_.substr(certain);
    return true;
}

}  // namespace moe
