#include "bind/server/replies/agent_reply.h"

namespace moe {
namespace {

constexpr int64_t kLongestSilenceMs = 10'000;
constexpr size_t kLongTextBytes = 1 << 20, kPieceBytes = 1 << 16;

json event(const std::string& type, json data) {
    data["type"] = type;
    return {{"event", type}, {"data", data}};
}

}  // namespace

AgentReply::AgentReply(task_response_type api, const json& request, std::string id, std::string model)
    : api_(api),
      tools_(request),
      codex_(request),
      stops_(json_value(request, "stop", json::array())),
      streaming_(json_value(request, "stream", false)),
      id_(std::move(id)),
      model_(std::move(model)) {
    if (api == TASK_RESPONSE_TYPE_OAI_CMPL) text_.emplace(request);
}

bool AgentReply::for_agents() const {
    return api_ == TASK_RESPONSE_TYPE_OAI_CHAT || api_ == TASK_RESPONSE_TYPE_OAI_RESP ||
           api_ == TASK_RESPONSE_TYPE_ANTHROPIC;
}

bool AgentReply::refuse(const server_task& task, int context, server_http_res& response) {
    context -= codex_.room_for_summary(context);
    if (!for_agents() || task.n_tokens() < context) return false;
    say_too_long(task.n_tokens(), context, response);
    return true;
}

// The pieces' sum differs from the whole by a token or two for each cut.
bool AgentReply::refuse_early(const json& prompt, const llama_vocab* vocabulary, int context,
                              server_http_res& response) {
    const std::string text = prompt.is_string() ? prompt.get<std::string>() : "";
    if (text.size() < kLongTextBytes) return false;
    size_t read = 0, tokens = 0;
    while (read < text.size() && tokens < size_t(context) + context / 8 + 1000) {
        size_t end = std::min(text.size(), read + kPieceBytes);
        while (end < text.size() && (text[end] & 0xC0) == 0x80) ++end;
        tokens += common_tokenize(vocabulary, text.substr(read, end - read), false, true).size();
        read = end;
    }
    if (read == text.size()) return false;
    say_too_long(int(tokens * text.size() / read), context - codex_.room_for_summary(context), response);
    return true;
}

void AgentReply::say_too_long(int tokens, int context, server_http_res& response) {
    // Clients know this error by its words: upstream's, Anthropic's and OpenAI's.
    server_task_result_error error;
    error.err_type = ERROR_TYPE_EXCEED_CONTEXT_SIZE;
    error.n_prompt_tokens = tokens;
    error.n_ctx = context;
    error.err_msg =
        string_format("request (%d tokens) exceeds the available context size (%d tokens), try increasing it", tokens,
                      context) +
        (api_ == TASK_RESPONSE_TYPE_ANTHROPIC
             ? string_format(" (prompt is too long: %d tokens > %d maximum)", tokens, context - 1)
             : " (context_length_exceeded)");
    if (!streaming_ || api_ != TASK_RESPONSE_TYPE_OAI_RESP) {
        response.status = 400;
        response.data = safe_json_to_str({{"error", error.to_json()}});
        return;
    }
    response.status = 200;
    response.content_type = "text/event-stream";
    response.data = format_oai_resp_sse(response_event("response.created", "in_progress"));
    if (codex_.can_ask()) {
        json completed = response_event("response.completed", "completed");
        codex_.ask(completed["data"]["response"]);
        response.data += format_oai_resp_sse(completed);
    } else {
        response.data += *failure(error.to_json());
    }
}

server_task_result_ptr AgentReply::first_result(server_response_reader& reader, const std::function<bool()>& gone) {
    if (api_ == TASK_RESPONSE_TYPE_OAI_RESP && !reader.states.empty()) id_ = reader.states[0].oai_resp_id;
    server_task_result_ptr result = reader.next([&] { return for_agents() || gone(); });
    if (result || gone()) return result;
    auto begin = std::make_unique<server_task_result_cmpl_partial>();
    begin->is_begin = begin->is_updated = true;
    return begin;
}

std::string AgentReply::opening(server_response_reader& reader) {
    if (api_ != TASK_RESPONSE_TYPE_OAI_RESP) return "";
    reader.states.at(0).oai_resp_created = true;
    return format_oai_resp_sse(response_event("response.created", "in_progress")) + heartbeat();
}

json AgentReply::response_event(const std::string& type, const char* status) const {
    return event(type,
                 {{"response", {{"id", id_}, {"object", "response"}, {"status", status}, {"output", json::array()}}}});
}

json AgentReply::sign_of_life() const {
    if (api_ == TASK_RESPONSE_TYPE_OAI_RESP) return response_event("response.in_progress", "in_progress");
    if (api_ == TASK_RESPONSE_TYPE_ANTHROPIC) return event("ping", json::object());
    const json choice = {{"finish_reason", nullptr}, {"index", 0}, {"delta", json::object()}};
    return {{"choices", json::array({choice})},
            {"created", std::time(nullptr)},
            {"id", id_},
            {"model", model_},
            {"object", "chat.completion.chunk"}};
}

// Clients' idle timers do not count comments.
std::string AgentReply::heartbeat() {
    if (!for_agents()) return ":\n\n";
    return api_ == TASK_RESPONSE_TYPE_OAI_CHAT ? format_oai_sse(sign_of_life()) : format_oai_resp_sse(sign_of_life());
}

std::optional<std::string> AgentReply::failure(const json& error) {
    const std::string type = json_value(error, "type", std::string()), message = json_value(error, "message", type);
    if (api_ == TASK_RESPONSE_TYPE_ANTHROPIC) {
        json data = error;
        data["error"] = json{{"type", json_value(error, "code", 500) < 500 ? "invalid_request_error" : "api_error"},
                             {"message", message}};
        return format_anthropic_sse(event("error", data));
    }
    if (api_ != TASK_RESPONSE_TYPE_OAI_RESP) return {};
    json failed = response_event("response.failed", "failed");
    failed["data"]["response"]["error"] =
        json{{"code", type == "exceed_context_size_error" ? "context_length_exceeded" : type}, {"message", message}};
    return format_oai_resp_sse(failed);
}

json AgentReply::translate(json result) {
    if (text_) text_->translate(result);
    if (!for_agents()) return result;
    json events = json::array();
    for (json& each : result.is_array() ? result : result.is_null() ? json::array() : json::array({result})) {
        if (!tools_.empty() && each.contains("choices")) {
            for (json& choice : each.at("choices")) translate_choice(choice);
        }
        if (each.contains("output")) {
            for (json& item : each.at("output")) tools_.restore_item(item);
        }
        if (each.contains("stop_sequence")) name_stop_sequence(each);
        if (json_value(each, "event", std::string()) == "message_delta")
            name_stop_sequence(each.at("data").at("delta"));
        codex_.go_on_after_full_context(each);
        const bool is_event = streaming_ && api_ == TASK_RESPONSE_TYPE_OAI_RESP && !tools_.empty();
        is_event ? translate_response_event(std::move(each), events) : events.push_back(std::move(each));
    }
    if (!streaming_) return events.at(0);
    // A parser may hold a long call's text back.
    if (events.empty() && ggml_time_ms() - last_event_ms_ > kLongestSilenceMs) events.push_back(sign_of_life());
    if (!events.empty()) last_event_ms_ = ggml_time_ms();
    return events;
}

// The template and the server's flags add stop strings of their own.
void AgentReply::name_stop_sequence(json& ending) const {
    bool is_clients = false;
    for (const json& stop : stops_) is_clients |= stop == ending.at("stop_sequence");
    if (is_clients) ending["stop_reason"] = "stop_sequence";
    if (!is_clients) ending["stop_sequence"] = nullptr;
}

// A custom tool's input is known only once the JSON around it is whole.
void AgentReply::translate_response_event(json given, json& events) {
    json& data = given.at("data");
    if (custom_items_.count(json_value(data, "item_id", std::string()))) return;
    if (data.contains("response") && data.at("response").contains("output")) {
        for (json& item : data.at("response").at("output")) tools_.restore_item(item);
    }
    if (data.contains("item")) {
        json& item = data.at("item");
        tools_.restore_item(item);
        if (item.contains("input") && !custom_items_.insert(item.at("id")).second) {
            const auto about_input = [&](const std::string& step, const char* key) {
                return event(
                    "response.custom_tool_call_input." + step,
                    {{"item_id", item.at("id")}, {"output_index", data.at("output_index")}, {key, item.at("input")}});
            };
            events.push_back(about_input("delta", "delta"));
            events.push_back(about_input("done", "input"));
        }
    }
    events.push_back(std::move(given));
}

void AgentReply::translate_choice(json& choice) {
    json& message = choice.at(streaming_ ? "delta" : "message");
    const int choice_index = json_value(choice, "index", 0);
    json calls = json::array();
    for (json& call : json_value(message, "tool_calls", json::array())) {
        const std::pair place(choice_index, json_value(call, "index", 0));
        const json function = json_value(call, "function", json::object());
        if (!streaming_) tools_.restore_call(call);
        if (streaming_ && tools_.is_custom(json_value(function, "name", std::string()))) {
            custom_calls_[place] = call;
        } else if (custom_calls_.count(place)) {
            json& so_far = custom_calls_[place].at("function");
            so_far["arguments"] =
                json_value(so_far, "arguments", std::string()) + json_value(function, "arguments", std::string());
        } else {
            calls.push_back(call);
        }
    }
    for (auto& [place, call] : custom_calls_) {
        if (place.first != choice_index || choice.at("finish_reason").is_null()) continue;
        tools_.restore_call(call);
        calls.push_back(call);
    }
    calls.empty() ? message.erase("tool_calls") : void(message["tool_calls"] = calls);
}

}  // namespace moe
