// Writes one JSON object. Nothing in moe/ reads JSON.
#pragma once

#include <cmath>
#include <type_traits>

#include "core/base.h"

namespace moe {

class Json {
public:
    template <class Value>
    Json& add(std::string_view key, const Value& value) {
        members_ += (members_.empty() ? "" : ", ") + encode(key) + ": " + encode(value);
        return *this;
    }

    std::string text() const { return "{" + members_ + "}"; }

private:
    static std::string encode(const Json& object) { return object.text(); }

    static std::string encode(std::string_view text) {
        std::string quoted = "\"";
        for (unsigned char c : text)
            quoted += c < ' ' || c == '"' || c == '\\' ? format("\\u%04x", c) : std::string(1, c);
        return quoted + '"';
    }

    template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
    static std::string encode(Number number) {
        if constexpr (std::is_same_v<Number, bool>) return number ? "true" : "false";
        if constexpr (std::is_integral_v<Number>) return std::to_string(number);
        if (!std::isfinite(double(number))) return "null";
        std::string text = format("%.9g", double(number));
        for (char& c : text) c = c == ',' ? '.' : c;  // the host program may have set a locale
        return text;
    }

    template <class Item>
    static std::string encode(const std::vector<Item>& items) {
        std::string list;
        for (const Item& item : items) list += (list.empty() ? "" : ", ") + encode(item);
        return "[" + list + "]";
    }

    std::string members_;
};

}  // namespace moe
