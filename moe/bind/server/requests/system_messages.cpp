#include <algorithm>

#include "bind/server/request_hooks.h"
#include "bind/server/requests/template_trial.h"

namespace moe {
namespace {

bool is_system(const common_chat_msg& message) {
    return message.role == "system" || message.role == "developer";
}

bool is_input(const common_chat_msg& message) {
    return message.role == "user" || message.role == "tool";
}

// Agents send the same message now as a string and now as a list.
std::string text_of(const common_chat_msg& message) {
    std::string text = message.content;
    for (const auto& part : message.content_parts) text += (text.empty() ? "" : "\n") + part.text;
    return text;
}

void append(common_chat_msg& message, const std::string& text) {
    auto& parts = message.content_parts;
    if (!parts.empty() && parts.back().type != "text") parts.push_back({"text", "", ""});
    (parts.empty() ? message.content : parts.back().text) += "\n\n" + text;
}

void prepend(common_chat_msg& message, const std::string& text) {
    auto& parts = message.content_parts;
    if (!parts.empty() && parts[0].type != "text") parts.insert(parts.begin(), {"text", "", ""});
    (parts.empty() ? message.content : parts[0].text).insert(0, text + "\n\n");
}

bool renders_all(const std::vector<std::string>& roles, bool use_jinja, const common_chat_templates* templates) {
    std::vector<common_chat_msg> messages;
    for (const std::string& role : roles)
        messages.push_back(message_of(role, "probe-" + std::to_string(messages.size())));
    const std::string prompt = prompt_for(messages, use_jinja, templates);
    size_t at = 0;  // one that moves them all to the front would spoil the prefix
    return std::all_of(messages.begin(), messages.end(), [&](const common_chat_msg& message) {
        return (at = prompt.find(message.content, at)) != prompt.npos;
    });
}

std::string quoted(const common_chat_msg& message) {
    return "<system>\n" + text_of(message) + "\n</system>";
}

// A user's message of its own is the last resort: it makes some templates drop the thinking before it.
void fold_late(std::vector<common_chat_msg>& messages, size_t first) {
    for (auto run = messages.begin() + first; (run = std::find_if(run, messages.end(), is_system)) != messages.end();) {
        const auto next = std::find_if_not(run, messages.end(), is_system);
        std::string text = quoted(*run);
        std::for_each(run + 1, next, [&](const common_chat_msg& more) { text += "\n\n" + quoted(more); });
        if (is_input(run[-1])) {
            append(run[-1], text);
        } else if (next != messages.end() && is_input(*next)) {
            prepend(*next, text);
        } else {
            *run++ = message_of("user", text);
        }
        run = messages.erase(run, next);
    }
}

}  // namespace

void fit_system_messages(common_chat_templates_inputs& inputs, const common_chat_templates* templates) {
    std::vector<common_chat_msg>& messages = inputs.messages;
    const auto renders = [&](const std::vector<std::string>& roles) {
        return renders_all(roles, inputs.use_jinja, templates);
    };
    const size_t leading = std::find_if_not(messages.begin(), messages.end(), is_system) - messages.begin();
    if (std::any_of(messages.begin() + leading, messages.end(), is_system) &&
        !renders({"system", "user", "assistant", "system", "user"}))
        fold_late(messages, leading);
    if (leading > 1 && !renders({"system", "system", "user"})) {
        messages[0] = message_of(messages[0].role, text_of(messages[0]));
        for (size_t i = 1; i < leading; ++i) append(messages[0], text_of(messages[i]));
        messages.erase(messages.begin() + 1, messages.begin() + leading);
    }
}

}  // namespace moe
