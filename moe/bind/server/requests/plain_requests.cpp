#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/agent_tools.h"
#include "bind/server/requests/attachments.h"
#include "bind/server/requests/limits.h"
#include "bind/server/requests/request_fields.h"
#include "bind/server/requests/tool_choice.h"

namespace moe {
namespace {

// SDKs write a null for what a reply did not have.
void erase_nulls(Json& object, std::initializer_list<const char*> keys) {
    for (const char* key : keys)
        if (object.is_object() && field(object, key).is_null()) object.erase(key);
}

// A call that was cut off may have got no further than its name.
void give_arguments(Json& call) {
    if (!call.is_object() || field(call, "arguments").is_string()) return;
    call["arguments"] = field(call, "arguments").is_null() ? "{}" : call.at("arguments").dump_safe();
}

void make_result_plain(Json& result, const std::string& key, Api api) {
    const Json& content = field(result, key);
    if (content.is_null()) {
        result[key] = "";
    } else if (!content.is_string() && !content.is_array()) {
        result[key] = content.contains("type") ? Json::array({content}) : Json(content.dump_safe());
    }
    make_parts_plain(result, key, api);
}

// False if nothing of it is left. Upstream reads only the first part.
bool make_reasoning_plain(Json& item) {
    std::vector<std::string> thoughts;
    for (const Json& part : list(item, list(item, "content").empty() ? "summary" : "content"))
        thoughts.push_back(text(part, "text"));
    if (thoughts.empty() && !text(item, "encrypted_content").empty()) note_encrypted_reasoning();
    item["summary"] = Json::array();
    item["content"] = Json::array({text_part(string_join(thoughts, "\n\n"))});
    return !thoughts.empty();
}

// False if nothing of it is left.
bool make_item_plain(Json& item, bool last) {
    if (!item.is_object()) return true;
    if (text(item, "type").empty() && item.contains("role")) item["type"] = "message";
    const std::string type = text(item, "type");
    if (type == "reasoning") return make_reasoning_plain(item);
    if (type == "function_call") {
        give_arguments(item);
    } else if (type == "function_call_output") {
        make_result_plain(item, "output", Api::Responses);
    } else if (item.contains("role") && (type == "message" || item.contains("content"))) {
        make_parts_plain(item, "content", Api::Responses);
    } else if (!type.empty()) {
        // The model would go on writing a last message of its own.
        const char* role = string_ends_with(type, "_call") && !last ? "assistant" : "user";
        item = Json{{"type", "message"}, {"role", role}, {"content", describe_unknown(item)}};
    }
    return true;
}

void make_chat_message_plain(Json& message) {
    erase_nulls(message, {"reasoning_content", "name", "tool_call_id", "tool_calls"});
    // A reply that was cut off may hold nothing else.
    if (text(message, "role") == "assistant" && message.contains("reasoning_content") && !message.contains("content"))
        message["content"] = "";
    if (text(message, "role") == "tool" && field(message, "content").is_object())
        make_result_plain(message, "content", Api::Chat);
    make_parts_plain(message, "content", Api::Chat);
    for (Json* call : members(message, "tool_calls")) {
        erase_nulls(*call, {"id"});
        if (!field(*call, "function").is_object()) continue;
        give_arguments(call->at("function"));
        if (field(*call, "type").is_null()) (*call)["type"] = "function";
    }
}

}  // namespace

Json plain_responses_request(Json request) {
    settle_responses_fields(request);
    flatten_responses_tools(request);
    const std::vector<Json*> given = members(request, "input");
    if (given.empty()) return request;
    Json items = Json::array();
    for (Json* item : given) {
        if (make_item_plain(*item, item == given.back())) items.push_back(std::move(*item));
    }
    request["input"] = std::move(items);
    return request;
}

Json plain_messages_request(Json request) {
    settle_messages_fields(request);
    if (!field(request, "messages").is_array()) throw std::invalid_argument("'messages' is required, as an array");
    make_parts_plain(request, "system", Api::Messages);
    for (Json* message : members(request, "messages")) {
        make_parts_plain(*message, "content", Api::Messages);
        for (Json* block : members(*message, "content"))
            if (text(*block, "type") == "tool_result") make_result_plain(*block, "content", Api::Messages);
    }
    return request;
}

void make_chat_request_plain(Json& request) {
    settle_chat_fields(request);
    flatten_chat_tools(request);
    check_tool_count(list(request, "tools").size());
    for (Json* tool : members(request, "tools")) {
        if (!tool->contains("function")) continue;
        Json& function = tool->at("function");
        erase_nulls(function, {"description"});
        check_schema(field(function, "parameters"), "the schema of the tool " + excerpt(text(function, "name")));
    }
    make_tool_choice_plain(request);
    for (Json* message : members(request, "messages")) make_chat_message_plain(*message);
}

void refuse_request() try { throw; } catch (const std::bad_alloc&) {
    throw;
} catch (const std::exception& error) {
    throw std::invalid_argument(error.what());
}

}  // namespace moe
