// Upstream knows only plain functions. Tools in a namespace, and custom ones that take free text, pass as such.
#pragma once

#include "json.h"

namespace moe {

// What the client called the tools that were changed, by the name that the model sees. It travels in the request.
class AgentTools {
public:
    explicit AgentTools(const common_json& request);

    bool empty() const { return tools_.empty(); }
    bool is_custom(const std::string& name) const;
    // Turns a Responses `function_call` item, or a chat completion's whole tool call, into the client's form.
    void restore_item(common_json& item) const;
    void restore_call(common_json& call) const;

private:
    const common_json tools_;
};

// Each changes a request's tools, and the calls of them in its history.
void flatten_responses_tools(common_json& request);
void flatten_chat_tools(common_json& request);

}  // namespace moe
