#include <algorithm>

#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"
#include "bind/server/requests/template_trial.h"

namespace moe {
namespace {

// Nearly every request has these shapes, so the answers are remembered.
class Template {
public:
    Template(const common_chat_templates* templates, bool use_jinja)
        : templates_(templates), use_jinja_(use_jinja), key_(key_of(templates) + char('0' + use_jinja)) {}

    // `turns` has a letter for each message: the user's, an answer, a call, or a tool's result, which T gives in parts.
    // True if the last one's text reaches the prompt.
    bool shows(const std::string& turns) const {
        static Memo<bool> answers;
        if (const std::optional<bool> known = answers.find(key_ + turns)) return *known;
        std::vector<common_chat_msg> messages;
        for (const char turn : turns) messages.push_back(probe(turn, "probe-" + std::to_string(messages.size())));
        const std::string last = "probe-" + std::to_string(turns.size() - 1);
        const bool shown = prompt_for(messages, use_jinja_, templates_).find(last) != last.npos;
        answers.add(key_ + turns, shown);
        return shown;
    }

    // Of turns with a call. One that fails on any call says nothing about these.
    bool mishandles(const std::string& turns) const { return shows("uct") && !shows(turns); }

private:
    static common_chat_msg probe(char turn, const std::string& words) {
        if (turn == 'c') return call_with("{}");
        if (turn == 'a') return message_of("assistant", words);
        if (turn == 'u') return message_of("user", words);
        common_chat_msg message = result_of(call_with("{}").tool_calls[0], words);
        if (turn == 'T')
            message.content_parts = {{"text", "probe", ""}, {"text", std::exchange(message.content, ""), ""}};
        return message;
    }

    const common_chat_templates* const templates_;
    const bool use_jinja_;
    const std::string key_;
};

bool is_text(const common_chat_msg& message) {
    const auto& parts = message.content_parts;
    return std::all_of(parts.begin(), parts.end(), [](const auto& part) { return part.type == "text"; });
}

// Keeps the order of their media.
void join(const common_chat_msg& first, const common_chat_msg& second, common_chat_msg& into) {
    if (!second.role.empty()) warn_once("a user's message is joined to its neighbour, as the template needs");
    std::vector<common_chat_msg_content_part> parts;
    for (const common_chat_msg* message : {&first, &second}) {
        if (!message->content.empty()) parts.push_back({"text", message->content, ""});
        parts.insert(parts.end(), message->content_parts.begin(), message->content_parts.end());
    }
    into.content.clear();
    into.content_parts = std::move(parts);
    if (!is_text(into)) return;
    into.content = into.render_content();
    into.content_parts.clear();
}

void join_answers(common_chat_msg& first, const common_chat_msg& second) {
    warn_once("two of the model's messages in a row are joined");
    const auto add = [](std::string& words, const std::string& more) {
        words += (words.empty() || more.empty() ? "" : "\n\n") + more;
    };
    first.content = first.render_content();
    first.content_parts.clear();
    add(first.content, second.render_content());
    add(first.reasoning_content, second.reasoning_content);
    first.tool_calls.insert(first.tool_calls.end(), second.tool_calls.begin(), second.tool_calls.end());
}

void add_missing_results(std::vector<common_chat_msg>& messages) {
    const std::vector<common_chat_tool_call> calls = messages.back().tool_calls;
    if (!calls.empty()) warn_once("a call without a result gets one that says that it was not run");
    for (const common_chat_tool_call& call : calls) messages.push_back(result_of(call, "[The call was not run.]"));
}

// For a template that wants an answer between any two messages of the user's.
void alternate(std::vector<common_chat_msg>& messages, const Template& chat) {
    std::vector<common_chat_msg> turns;
    for (common_chat_msg& message : messages) {
        const bool after_call = !turns.empty() && !turns.back().tool_calls.empty();
        const auto follows = [&](const char* role) { return !turns.empty() && turns.back().role == role; };
        if (message.role == "tool" && follows("user") && chat.mishandles("ucut")) {
            join(turns.back(), message, message);
            turns.pop_back();
        }
        if (message.role == "user" &&
            (follows("user") ? !chat.shows("uu") : follows("tool") && chat.mishandles("uctu"))) {
            join(turns.back(), message, turns.back());
            continue;
        }
        if (message.role == "assistant" && follows("assistant") && is_text(message) && chat.shows("uau") &&
            !chat.shows("uaau")) {
            join_answers(turns.back(), message);
            continue;
        }
        const bool unanswered =
            message.role == "user" && after_call && (&message == &messages.back() || (&message)[1].role != "tool");
        if (unanswered && chat.mishandles("ucu")) {
            add_missing_results(turns);
            join(turns.back(), message, turns.back());
            continue;
        }
        turns.push_back(std::move(message));
    }
    messages = std::move(turns);
}

}  // namespace

void fit_last_messages(std::vector<common_chat_msg>& messages) {
    const auto is_models = [](const common_chat_msg& message) { return message.role == "assistant"; };
    const auto first = std::find_if_not(messages.rbegin(), messages.rend(), is_models).base();
    if (first == messages.end()) return;
    for (auto each = first + 1; each != messages.end(); ++each) join_answers(*first, *each);
    messages.erase(first + 1, messages.end());
    add_missing_results(messages);
}

void fit_message_shapes(common_chat_templates_inputs& inputs, const common_chat_templates* templates) {
    const Template chat(templates, inputs.use_jinja);
    if (chat.shows("u")) alternate(inputs.messages, chat);
    for (common_chat_msg& message : inputs.messages) {
        if (message.role == "tool" && !message.content_parts.empty() && is_text(message) && chat.mishandles("ucT"))
            join(message, {}, message);
    }
}

}  // namespace moe
