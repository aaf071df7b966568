// A control token that a message only quotes has a mark put inside it, so that the tokenizer does not find it. The mark
// is digits, which pass through whatever a chat template does to the text, and the tokenizer then takes it out.
#pragma once

#include <forward_list>
#include <string>

#include "include/pymoe.h"

namespace moe {

// It is random, so no text holds it by itself.
PYMOE_API const std::string& quote_mark();
PYMOE_API std::string without_quote_marks(std::string_view text);

// For the tokenizer, once it has split its text at the special tokens. The fragments refer to the result.
template <class Fragment>
std::forward_list<std::string> drop_quote_marks(std::forward_list<Fragment>& fragments) {
    std::forward_list<std::string> texts;
    for (auto before = fragments.before_begin(); std::next(before) != fragments.end();) {
        const Fragment& next = *std::next(before);
        const std::string_view text = std::string_view(next.raw_text).substr(next.offset, next.length);
        if (text.find(quote_mark()) == text.npos) {
            ++before;
            continue;
        }
        const std::string& plain = texts.emplace_front(without_quote_marks(text));
        fragments.erase_after(before);
        if (!plain.empty()) before = fragments.emplace_after(before, plain, 0, plain.size());
    }
    return texts;
}

}  // namespace moe
