#include "bind/python/exports.h"

#include "bind/api/guarded.h"
#include "bind/llama/quote_mark.h"
#include "bind/server/config/options.h"
#include "bind/server/config/repository.h"

using namespace moe;

namespace {

std::string text_of(const common_chat_msg& message, bool goes_on) {
    json calls = json::array();
    for (const common_chat_tool_call& call : message.tool_calls)
        calls.push_back(json{{"id", call.id}, {"name", call.name}, {"arguments", call.arguments}});
    return safe_json_to_str(json{{"content", message.content},
                                 {"reasoning", message.reasoning_content},
                                 {"calls", calls},
                                 {"goes_on", goes_on}});
}

}  // namespace

const char* pymoe_server_error() {
    return last_error().c_str();
}

const char* pymoe_describe_flags() {
    return guarded([] { return describe_flags().dump(); });
}

const char* pymoe_choose_files(const char* const* names, const char* tag, const char* file) {
    return guarded([&] {
        std::vector<std::string> listing;
        while (*names) listing.push_back(*names++);
        const RepositoryChoice choice = choose_files(listing, tag, file);
        return json{{"shards", choice.shards}, {"projector", choice.projector}, {"mtp", choice.mtp}}.dump();
    });
}

int pymoe_is_model_file(const char* name) {
    return is_model_file(name);
}

const char* pymoe_chat_format_open(const llama_model* model, server_chat_params** format) {
    return guarded([&] {
        *format = new server_chat_params(chat_format_of(*model));
        return common_chat_templates_get_caps((*format)->tmpls.get()).dump();
    });
}

void pymoe_chat_format_free(server_chat_params* format) {
    delete format;
}

const char* pymoe_chat_render(const llama_model* model, const server_chat_params* format, const char* request) {
    return guarded([&] {
        common_chat_session session;
        open_chat(*model, *format, json::parse(request), session);
        const std::string prompt = session.prompt().str();
        return safe_json_to_str(json{{"marked", prompt}, {"plain", without_quote_marks(prompt)}});
    });
}

const char* pymoe_reply_open(const llama_model* model, const server_chat_params* format, const char* request,
                             Reply** reply) {
    return guarded([&] {
        *reply = new Reply(*model, format, json::parse(request));
        return safe_json_to_str(json{{"prompt", (*reply)->prompt()}});
    });
}

void pymoe_reply_free(Reply* reply) {
    delete reply;
}

const char* pymoe_reply_accept_prompt(Reply* reply, const char* tokens) {
    return guarded([&] {
        reply->accept_prompt(json::parse(tokens).get<llama_tokens>());
        return "{}";
    });
}

const char* pymoe_reply_sample(Reply* reply, llama_context* context) {
    return guarded([&] { return json{{"token", reply->sample(*context)}}.dump(); });
}

const char* pymoe_reply_add(Reply* reply, llama_token token) {
    return guarded([&] {
        const bool goes_on = reply->add(token);
        return text_of(reply->message(), goes_on);
    });
}

const char* pymoe_reply_finish(Reply* reply) {
    return guarded([&] {
        reply->finish();
        return text_of(reply->message(), false);
    });
}
