#include "bind/server/json_fields.h"
#include "bind/server/request_hooks.h"
#include "server-task.h"

namespace moe {
namespace {

constexpr const char* kParseError = "parse_error";

// `truncated` is also set by a context shift, after which the reply goes on.
bool ran_out_of_context(const server_task_result_cmpl_final& result) {
    return result.truncated && result.n_decoded != result.generation_params.n_predict;
}

common_chat_msg parsed_so_far(const common_chat_session& session) try {
    return common_chat_parse(session.input, true, session.parser_params);
} catch (const std::runtime_error&) {
    return {};
}

void mark_response(Json& response, bool out_of_context) {
    response["status"] = "incomplete";
    // The API has no other reason for a reply that is too long, and its clients may refuse one of ours.
    response["incomplete_details"] = Json{{"reason", "max_output_tokens"}, {"context_full", out_of_context}};
    response["completed_at"] = nullptr;
    if (!response.at("output").empty()) response.at("output").back()["status"] = "incomplete";
}

void mark_response_events(Json& events, bool out_of_context) {
    Json& last = events.back().at("data");
    events.back()["event"] = "response.incomplete";
    last["type"] = "response.incomplete";
    mark_response(last.at("response"), out_of_context);
    if (events.size() > 1) events.at(events.size() - 2).at("data").at("item")["status"] = "incomplete";
}

}  // namespace

common_chat_msg finish_reply(common_chat_session& session, const common_chat_input& last) try {
    return session.finish(last);
} catch (const std::runtime_error& error) {
    common_chat_msg message = parsed_so_far(session);
    if (message.empty()) message = session.msg();
    if (message.empty()) message.content = session.input.text;
    if (message.empty()) throw;
    message.role = "assistant";
    message.extra_json = Json{{kParseError, error.what()}}.dump_safe();
    return message;
}

void require_parsed(const server_task_result_cmpl_final& result) {
    const std::string error = text(Json::parse_no_throw(result.oaicompat_msg.extra_json), kParseError);
    if (!error.empty() && result.stop != STOP_TYPE_LIMIT) throw std::runtime_error(error);
}

Json mark_if_cut(const server_task_result_cmpl_final& result, Json reply) {
    if (result.stop != STOP_TYPE_LIMIT) return reply;
    const bool out_of_context = ran_out_of_context(result);
    if (result.res_type == TASK_RESPONSE_TYPE_OAI_RESP) {
        result.stream ? mark_response_events(reply, out_of_context) : mark_response(reply, out_of_context);
    } else if (out_of_context) {
        Json& ending = result.stream ? reply.at(reply.size() - 2).at("data").at("delta") : reply;
        ending["stop_reason"] = "model_context_window_exceeded";
    }
    return reply;
}

}  // namespace moe
