#include "bind/server/json_fields.h"
#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/template_trial.h"

namespace moe {
namespace {

// Whether the template shows arguments that are no JSON, or else JSON that is no object, as they are.
bool shows_arguments(bool is_json, bool use_jinja, const common_chat_templates* templates) {
    const std::string mark = "918273645";
    const auto shows = [&](const std::string& arguments) {
        const common_chat_msg call = call_with(arguments);
        return prompt_for({message_of("user", "probe"), call, result_of(call.tool_calls[0], "probe")}, use_jinja,
                          templates)
                   .find(mark) != mark.npos;
    };
    return is_json ? shows(mark) && shows("[" + mark + "]") : shows("[" + mark);
}

std::string as_object(const std::string& arguments, const Json& parsed) {
    if (parsed.is_null() || string_strip(arguments).empty()) return "{}";
    if (parsed.is_string() && Json::parse_no_throw(parsed).is_object()) return parsed;  // encoded twice
    return Json{{"invalid_arguments", arguments}}.dump_safe();
}

}  // namespace

void fit_call_arguments(common_chat_templates_inputs& inputs, const common_chat_templates* templates) {
    std::map<bool, bool> shown;
    for (common_chat_msg& message : inputs.messages) {
        for (common_chat_tool_call& call : message.tool_calls) {
            const Json parsed = Json::parse_no_throw(call.arguments);
            if (parsed.is_object()) continue;
            const bool is_json = !parsed.is_discarded();
            if (!shown.count(is_json)) shown[is_json] = shows_arguments(is_json, inputs.use_jinja, templates);
            if (shown[is_json]) continue;
            warn_once("the arguments of an earlier call of " + excerpt(call.name) +
                          " are not a JSON object, so the model sees them inside one",
                      call.arguments);
            call.arguments = as_object(call.arguments, parsed);
        }
    }
}

}  // namespace moe
