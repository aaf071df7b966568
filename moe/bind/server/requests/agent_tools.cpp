#include "bind/server/requests/agent_tools.h"

#include "bind/server/json_fields.h"

namespace moe {
namespace {

constexpr const char* kChangedTools = "pymoe_changed_tools";

// A chat completion's tool has its fields in an object named after its type.
Json fields_of(const Json& tool) {
    const std::string type = text(tool, "type");
    return tool.is_object() && tool.contains(type) && tool.at(type).is_object() ? tool.at(type) : tool;
}

Json as_function(const Json& custom) {
    std::string description = text(custom, "description");
    const Json format = fields_of(custom.value("format", Json::object()));
    if (!text(format, "definition").empty())
        description +=
            "\n\nThe input follows this " + text(format, "syntax") + " grammar:\n" + text(format, "definition");
    const Json input = {{"type", "string"}, {"description", "The tool's input, as plain text"}};
    return {
        {"name", text(custom, "name")},
        {"description", description},
        {"parameters", {{"type", "object"}, {"properties", {{"input", input}}}, {"required", Json::array({"input"})}}}};
}

std::string arguments_of(const std::string& input) {
    return Json{{"input", input}}.dump_safe();
}

std::string input_of(const std::string& arguments) {
    const Json parsed = Json::parse_no_throw(arguments);
    return parsed.is_object() && parsed.contains("input") && parsed.at("input").is_string() ? text(parsed, "input")
                                                                                            : arguments;
}

void flatten_tools(Json& request, bool nested) {
    struct Entry {
        Json tool;
        std::string space, introduction;
    };
    std::vector<Entry> entries;
    std::map<std::string, int> uses;
    for (const Json& tool : list(request, "tools")) {
        const bool group = text(tool, "type") == "namespace";
        std::string introduction = group ? text(fields_of(tool), "description") : "";
        for (const Json& each : group ? list(fields_of(tool), "tools") : Json::array({tool})) {
            entries.push_back({each, group ? text(fields_of(tool), "name") : "", std::exchange(introduction, "")});
            ++uses[text(fields_of(each), "name")];
        }
    }
    Json tools = Json::array(), changed = Json::object();
    for (const auto& [tool, space, introduction] : entries) {
        const bool custom = text(tool, "type") == "custom";
        if (!custom && (space.empty() || text(tool, "type") != "function")) {
            tools.push_back(tool);
            continue;
        }
        Json function = custom ? as_function(fields_of(tool)) : fields_of(tool);
        const std::string own = text(function, "name");
        if (own.empty()) throw std::invalid_argument("a tool needs a 'name'");
        // Agents' instructions use the short name.
        const std::string name = uses[own] > 1 && !space.empty() ? space + "__" + own : own;
        function["name"] = name;
        if (!introduction.empty()) function["description"] = introduction + "\n\n" + text(function, "description");
        nested ? function.erase("type") : void(function["type"] = "function");
        tools.push_back(nested ? Json{{"type", "function"}, {"function", function}} : function);
        changed[name] = Json{{"name", own}, {"namespace", space}, {"custom", custom}};
    }
    if (changed.empty()) return;
    request["tools"] = tools;
    request[kChangedTools] = changed;
}

}  // namespace

void flatten_responses_tools(Json& request) {
    flatten_tools(request, false);
    const Json changed = request.value(kChangedTools, Json::object());
    for (Json* each : members(request, "input")) {
        Json& item = *each;
        const std::string type = text(item, "type");
        if (type == "custom_tool_call_output") item["type"] = "function_call_output";
        if (type == "custom_tool_call") {
            item["type"] = "function_call";
            item["arguments"] = arguments_of(text(item, "input"));
        }
        if (const std::string name = text(item, "namespace") + "__" + text(item, "name"); changed.contains(name))
            item["name"] = name;
    }
}

void flatten_chat_tools(Json& request) {
    flatten_tools(request, true);
    if (!request.contains("messages") || !request.at("messages").is_array()) return;
    for (Json& message : request.at("messages")) {
        if (list(message, "tool_calls").empty()) continue;
        for (Json& call : message.at("tool_calls")) {
            if (text(call, "type") != "custom") continue;
            const Json fields = fields_of(call);
            call["type"] = "function";
            call["function"] = Json{{"name", text(fields, "name")}, {"arguments", arguments_of(text(fields, "input"))}};
        }
    }
}

AgentTools::AgentTools(const Json& request) : tools_(request.value(kChangedTools, Json::object())) {}

bool AgentTools::is_custom(const std::string& name) const {
    return tools_.contains(name) && tools_.at(name).value("custom", false);
}

void AgentTools::restore_item(Json& item) const {
    const std::string name = text(item, "name");
    if (text(item, "type") != "function_call" || !tools_.contains(name)) return;
    item["name"] = text(tools_.at(name), "name");
    if (const std::string space = text(tools_.at(name), "namespace"); !space.empty()) item["namespace"] = space;
    if (!is_custom(name)) return;
    item["type"] = "custom_tool_call";
    item["input"] = input_of(text(item, "arguments"));
    item.erase("arguments");
}

void AgentTools::restore_call(Json& call) const {
    const Json function = call.at("function");
    if (!is_custom(text(function, "name"))) return;
    call["type"] = "custom";
    call["custom"] = Json{{"name", text(function, "name")}, {"input", input_of(text(function, "arguments"))}};
    call.erase("function");
}

}  // namespace moe
