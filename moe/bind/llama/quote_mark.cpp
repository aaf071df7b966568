#include "bind/llama/quote_mark.h"

#include "platform/platform.h"

namespace moe {

// Its first digit comes nowhere else in it, so digits beside a mark cannot shift where it is found.
const std::string& quote_mark() {
    static const std::string mark = format("9%022jo", uintmax_t(system_environment().random_seed()));
    return mark;
}

std::string without_quote_marks(std::string_view text) {
    std::string plain;
    for (size_t at; (at = text.find(quote_mark())) != text.npos; text.remove_prefix(at + quote_mark().size()))
        plain += text.substr(0, at);
    return plain += text;
}

}  // namespace moe
