#include "bind/server/requests/tool_choice.h"

#include "bind/server/json_fields.h"

namespace moe {
namespace {

constexpr const char* kChosenTools = "pymoe_chosen_tools";

// A chat completion has the fields in an object named after the type, and Responses has them beside it.
const Json& fields_of(const Json& typed) {
    const Json& inner = field(typed, text(typed, "type"));
    return inner.is_object() ? inner : typed;
}

std::string offered_name(const Json& choice, const Json& request) {
    const std::string type = text(choice, "type"), name = text(fields_of(choice), "name");
    if (type != "function" && type != "custom")
        throw std::invalid_argument("'tool_choice' can name a function or a custom tool, but not the type " +
                                    excerpt(type));
    for (const std::string& wanted : {text(choice, "namespace") + "__" + name, name}) {
        for (const Json& tool : list(request, "tools")) {
            if (text(fields_of(tool), "name") == wanted) return wanted;
        }
    }
    throw std::invalid_argument("'tool_choice' names " + excerpt(name) + ", which is not one of the 'tools'");
}

}  // namespace

void make_tool_choice_plain(Json& request) {
    const Json choice = field(request, "tool_choice");
    request.erase(kChosenTools);
    if (choice.is_null() || choice.is_string()) return;
    const bool allows = text(choice, "type") == "allowed_tools";
    Json names = Json::array();
    for (const Json& each : allows ? list(fields_of(choice), "tools") : Json::array({choice}))
        names.push_back(offered_name(each, request));
    const std::string mode = allows ? text(fields_of(choice), "mode") : "required";
    request["tool_choice"] = names.empty() && mode == "auto" ? "none" : mode;
    if (!allows) request["parallel_tool_calls"] = false;
    if (!names.empty()) request[kChosenTools] = std::move(names);
}

std::vector<common_chat_tool> chosen_tools(const Json& request, const std::vector<common_chat_tool>& tools) {
    if (!request.contains(kChosenTools)) return tools;
    const auto listed = request.at(kChosenTools).get<std::vector<std::string>>();
    const std::set<std::string> names(listed.begin(), listed.end());
    std::vector<common_chat_tool> chosen;
    std::copy_if(tools.begin(), tools.end(), std::back_inserter(chosen),
                 [&](const auto& tool) { return names.count(tool.name); });
    return chosen;
}

}  // namespace moe
