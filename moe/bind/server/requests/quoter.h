// Keeps the control tokens in a message's text from being read as such. See bind/llama/quote_mark.h.
#pragma once

#include <bitset>

#include "chat.h"
#include "trie.h"

namespace moe {

class Quoter {
public:
    // Some models' markers, such as <tool_response>, are ordinary added tokens, which only their template gives away.
    Quoter(const llama_vocab* vocabulary, const std::string& chat_template);

    std::string quoted(const std::string& text) const;
    // All but the text of the model's own messages, where its tokens are meant.
    void quote(common_chat_templates_inputs& inputs) const;

private:
    void quote_json(std::string& text, const char* only_key) const;
    bool quote_values(common_json& value, const char* only_key, bool is_wanted) const;

    common_trie tokens_;
    std::bitset<256> first_bytes_;
};

}  // namespace moe
