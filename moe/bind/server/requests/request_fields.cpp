#include "bind/server/requests/request_fields.h"

#include "bind/server/json_fields.h"
#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/limits.h"

namespace moe {
namespace {

struct Refusal {
    const char *field, *reason;
};
constexpr const char *kNoState = "this server keeps no replies or conversations by id, so send the whole history",
                     *kNoModeration = "this server has no moderation model",
                     *kNoHostedTools = "this server runs no tools itself";

[[noreturn]] void refuse(const std::string& name, const std::string& reason) {
    throw std::invalid_argument("'" + name + "' is not supported: " + reason);
}

// False, empty and null ask for nothing.
bool asks_for(const Json& request, const char* name) {
    const Json& value = field(request, name);
    return !value.is_null() && value != Json(false) && value != "" && !(value.is_array() && value.empty());
}

bool holds(const Json& request, const char* name, const char* word) {
    for (const Json& each : list(request, name)) {
        if (each == word) return true;
    }
    return false;
}

// Upstream takes a field of another type for an absent one.
void require_types(const Json& request) {
    const auto require = [&](std::initializer_list<const char*> names, bool (Json::*is_right)() const,
                             const char* type) {
        for (const char* name : names) {
            if (request.contains(name) && !(request.at(name).*is_right)())
                throw std::invalid_argument(std::string("'") + name + "' must be " + type);
        }
    };
    require({"tools", "stop_sequences", "include", "modalities"}, &Json::is_array, "an array");
    require({"response_format", "stream_options", "chat_template_kwargs", "output_config", "reasoning"},
            &Json::is_object, "an object");
    require({"parallel_tool_calls", "echo"}, &Json::is_boolean, "true or false");
    require({"instructions", "reasoning_effort", "suffix"}, &Json::is_string, "a string");
}

void settle(Json& request, std::initializer_list<Refusal> refusals) {
    if (!request.is_object()) throw std::invalid_argument("the request must be a JSON object");
    std::vector<std::string> nulls;
    for (const auto& [name, value] : request.items()) {
        if (value.is_null()) nulls.push_back(name);
    }
    for (const std::string& name : nulls) request.erase(name);
    require_types(request);
    for (const auto& [name, reason] : refusals) {
        if (asks_for(request, name)) refuse(name, reason);
    }
}

// Agents offer a search beside their own tools, and can do without it. A request with no other tool depends on it.
void drop_hosted_tools(Json& request, const std::function<bool(const Json&)>& is_clients) {
    Json kept = Json::array();
    std::string hosted;
    for (Json* tool : members(request, "tools")) {
        if (is_clients(*tool)) {
            kept.push_back(std::move(*tool));
            continue;
        }
        hosted = "the tool of type " + excerpt(text(*tool, "type"));
        warn_once(hosted + " is left out: " + kNoHostedTools + ", and knows no schema for it");
    }
    if (kept.empty() && !hosted.empty()) throw std::invalid_argument(hosted + " is not supported: " + kNoHostedTools);
    if (!kept.empty()) request["tools"] = std::move(kept);
}

Json as_chat_choice(const Json& choice) {
    const std::string type = text(choice, "type");
    if (type == "auto" || type == "none") return type;
    if (type == "any") return "required";
    if (type == "tool") return {{"type", "function"}, {"name", text(choice, "name")}};
    throw std::invalid_argument("'tool_choice' needs a 'type' of auto, any, tool or none");
}

}  // namespace

void settle_chat_fields(Json& request) {
    settle(request, {{"audio", "this route answers in text"},
                     {"functions", "send them as 'tools'"},
                     {"function_call", "use 'tool_choice'"},
                     {"moderation", kNoModeration},
                     {"web_search_options", kNoHostedTools}});
    if (holds(request, "modalities", "audio")) refuse("modalities", "this route answers in text");
    if (request.contains("logprobs") && !request.at("logprobs").is_boolean())
        throw std::invalid_argument("'logprobs' must be true or false");
    for (const Json& message : list(request, "messages")) {
        if (asks_for(message, "function_call") || text(message, "role") == "function")
            refuse("function_call", "use 'tool_calls', and the role 'tool'");
    }
    check_schema(field(request, "response_format"), "'response_format'");
    check_schema(field(field(request, "response_format"), "schema"), "'response_format'");
    check_schema(field(field(field(request, "response_format"), "json_schema"), "schema"), "'response_format'");
    check_schema(field(request, "json_schema"), "'json_schema'");
}

void settle_responses_fields(Json& request) {
    settle(request, {{"background", kNoState},
                     {"conversation", kNoState},
                     {"previous_response_id", kNoState},
                     {"prompt", "this server keeps no prompt templates"},
                     {"moderation", kNoModeration}});
    const char* const use_chat = "log-probabilities come from /v1/chat/completions";
    if (holds(request, "include", "message.output_text.logprobs")) refuse("include", use_chat);
    if (request.contains("top_logprobs") && request.at("top_logprobs") != 0) refuse("top_logprobs", use_chat);
    request.erase("top_logprobs");
    drop_hosted_tools(request, [](const Json& tool) {
        const std::string type = text(tool, "type");
        return type == "function" || type == "custom" || type == "namespace";
    });
}

// Upstream's converter passes on whatever is in extra_params.
void settle_messages_fields(Json& request) {
    settle(request, {{"container", kNoHostedTools},
                     {"mcp_servers", kNoHostedTools},
                     {"compaction", "this server writes no summaries of its own"},
                     {"thread", kNoState},
                     {"resumption", kNoState}});
    drop_hosted_tools(request, [](const Json& tool) {
        return tool.contains("input_schema") || text(tool, "type").empty() || text(tool, "type") == "custom";
    });
    Json passed = Json::object();
    if (request.contains("tool_choice")) {
        passed["tool_choice"] = as_chat_choice(request.at("tool_choice"));
        if (asks_for(request.at("tool_choice"), "disable_parallel_tool_use")) passed["parallel_tool_calls"] = false;
    }
    const Json& format = request.contains("output_format") ? request.at("output_format")
                                                           : field(field(request, "output_config"), "format");
    if (!format.is_null()) passed["response_format"] = format;
    if (request.contains("thinking")) {
        const std::string type = text(request.at("thinking"), "type");
        if (type != "enabled" && type != "disabled" && type != "adaptive" && type != "between_tools")
            throw std::invalid_argument("'thinking' needs a 'type' of enabled, disabled, adaptive or between_tools");
        if ((type == "enabled" || type == "disabled") &&
            field(field(request, "chat_template_kwargs"), "enable_thinking").is_null())
            request["chat_template_kwargs"]["enable_thinking"] = type == "enabled";
    }
    for (const auto& [name, value] : passed.items()) {
        if (field(field(request, "extra_params"), name).is_null()) request["extra_params"][name] = value;
    }
}

void settle_completion_fields(Json& request) {
    settle(request, {});
    if (request.value("best_of", 1) > request.value("n", 1))
        refuse("best_of", "ask for 'n' choices with 'logprobs', and pick one");
    if (asks_for(request, "echo") && asks_for(request, "logprobs"))
        refuse("echo", "this server gives no 'logprobs' for a prompt's own tokens");
}

Json plain_raw_request(Json request) {
    check_schema(field(request, "json_schema"), "'json_schema'");
    return request;
}

void check_embedding_fields(const Json& request, const llama_model* model) {
    const int own = llama_model_n_embd_out(model);
    if (!field(request, "dimensions").is_null() && request.at("dimensions") != own)
        refuse("dimensions",
               string_format("this model's embeddings have %d, and its file does not say that they may be cut", own));
}

}  // namespace moe
