// Finds out what a chat template takes, by trying it on a made-up conversation.
#pragma once

#include "chat.h"

namespace moe {

inline common_chat_msg message_of(std::string role, std::string content) {
    common_chat_msg message;
    message.role = std::move(role);
    message.content = std::move(content);
    return message;
}

// Some templates insist on an id of nine characters.
inline common_chat_msg call_with(std::string arguments) {
    common_chat_msg message = message_of("assistant", "");
    message.tool_calls = {{"probe", std::move(arguments), "probe0000"}};
    return message;
}

inline common_chat_msg result_of(const common_chat_tool_call& call, std::string content) {
    common_chat_msg message = message_of("tool", std::move(content));
    message.tool_call_id = call.id;
    return message;
}

// To remember an outcome by.
inline std::string key_of(const common_chat_templates* templates) {
    return std::to_string(std::hash<std::string>()(common_chat_templates_source(templates)));
}

// Empty if the template refuses.
inline std::string prompt_for(std::vector<common_chat_msg> messages, bool use_jinja,
                              const common_chat_templates* templates) try {
    common_chat_templates_inputs trial;
    trial.use_jinja = use_jinja;
    trial.messages = std::move(messages);
    return common_chat_templates_apply(templates, trial).prompt.str();
} catch (const std::exception&) {
    return "";
}

}  // namespace moe
