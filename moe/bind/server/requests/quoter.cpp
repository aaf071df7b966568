#include "bind/server/requests/quoter.h"

#include "bind/llama/quote_mark.h"

namespace moe {

Quoter::Quoter(const llama_vocab* vocabulary, const std::string& chat_template) {
    if (!vocabulary || llama_vocab_type(vocabulary) == LLAMA_VOCAB_TYPE_NONE) return;
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
        const int kind = llama_vocab_get_attr(vocabulary, token);
        if (!(kind & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN | LLAMA_TOKEN_ATTR_USER_DEFINED))) continue;
        const std::string text = llama_vocab_get_text(vocabulary, token);
        const bool is_marker = string_starts_with(text, "<|") ||
                               (text.find_first_of("<[") != text.npos && chat_template.find(text) != text.npos);
        if (text.empty() || (kind & LLAMA_TOKEN_ATTR_USER_DEFINED && !is_marker)) continue;
        tokens_.insert(text);
        first_bytes_.set(uint8_t(text[0]));
    }
}

// Also where the text ends in the start of one, since a template may put the next part right after it.
std::string Quoter::quoted(const std::string& text) const {
    std::string marked;
    size_t copied = 0;
    for (size_t at = 0; at < text.size(); ++at) {
        if (!first_bytes_[uint8_t(text[at])] || tokens_.check_at(text, at) == common_trie::NO_MATCH) continue;
        const size_t inside = std::min(text.size(), at + common_utf8_sequence_length(text[at]));
        marked.append(text, copied, inside - copied).append(quote_mark());
        at = (copied = inside) - 1;
    }
    return marked.append(text, copied);
}

void Quoter::quote(common_chat_templates_inputs& inputs) const {
    for (common_chat_msg& message : inputs.messages) {
        for (common_chat_tool_call& call : message.tool_calls) quote_json(call.arguments, nullptr);
        if (message.role == "assistant") continue;
        message.content = quoted(message.content);
        for (common_chat_msg_content_part& part : message.content_parts) {
            if (part.type == "text") part.text = quoted(part.text);
        }
    }
    for (common_chat_tool& tool : inputs.tools) {
        tool.description = quoted(tool.description);
        quote_json(tool.parameters, "description");  // the rest goes into the grammar too
    }
}

// A template may show the text as it was sent, so its escapes and spaces stay where they can.
void Quoter::quote_json(std::string& text, const char* only_key) const {
    if (!only_key) text = quoted(text);
    common_json value = common_json::parse_no_throw(text);
    if (quote_values(value, only_key, !only_key)) text = value.dump_safe();
}

bool Quoter::quote_values(common_json& value, const char* only_key, bool is_wanted) const {
    bool changed = false;
    if (value.is_string() && is_wanted) {
        const std::string given = value, marked = quoted(given);
        if ((changed = marked.size() != given.size())) value = marked;
    } else if (value.is_array()) {
        for (common_json& each : value) changed |= quote_values(each, only_key, !only_key);
    } else if (value.is_object()) {
        for (const auto& [key, each] : value.items())
            changed |= quote_values(each, only_key, !only_key || key == only_key);
    }
    return changed;
}

}  // namespace moe
