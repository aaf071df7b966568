// From a request's messages to its prompt, its grammar and its parser.
#include "bind/server/request_hooks.h"
#include "bind/server/requests/quoter.h"
#include "bind/server/requests/tool_choice.h"
#include "bind/upstream_size.h"

namespace moe {

MOE_ASSERT_SIZE(common_chat_session, 848, "open_session() must replace all that holds the prompt");

common_chat_session open_session(const common_json& request, common_chat_templates_inputs& inputs,
                                 const common_chat_templates* templates, const llama_vocab* vocabulary,
                                 const common_chat_session_params& params) {
    const bool must_call = inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED;
    if (must_call && inputs.tools.empty())
        throw std::invalid_argument("'tool_choice' asks for a call, but there are no 'tools'");
    if (must_call) inputs.json_schema.clear();  // it describes text, of which there will be none
    if (!inputs.json_schema.empty() && !inputs.tools.empty() && inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_AUTO)
        throw std::invalid_argument(
            "a reply in a JSON format cannot also call a tool here: leave the format or the 'tools' out, or give a "
            "'tool_choice' of none");
    Quoter(vocabulary, common_chat_templates_source(templates)).quote(inputs);

    // The prompt shows all the tools, so that it stays cached.
    std::vector<common_chat_tool> all = std::exchange(inputs.tools, chosen_tools(request, inputs.tools));
    common_chat_session session(templates, vocabulary, inputs, params);
    if (must_call && session.grammar().empty())
        throw std::invalid_argument(
            "'tool_choice' asks for a call, but this chat template has no form for one that the server knows");
    if (inputs.tools.size() == all.size()) return session;
    inputs.tools = std::move(all);
    session.prompt_parts = common_chat_templates_apply(templates, inputs).prompt;
    return session;
}

}  // namespace moe
