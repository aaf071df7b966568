#include "engine/base/text.h"

#include <cstdarg>
#include <cstdio>
#include <system_error>

namespace moe {

std::string format(const char* pattern, ...) {
    va_list measured, written;
    va_start(measured, pattern);
    va_copy(written, measured);
    std::string text(vsnprintf(nullptr, 0, pattern, measured), '\0');
    vsnprintf(text.data(), text.size() + 1, pattern, written);
    va_end(written);
    va_end(measured);
    return text;
}

std::string format_size(uint64_t bytes) {
    if (bytes >= GiB) return format("%.1f GiB", double(bytes) / GiB);
    return bytes >= MiB ? format("%.0f MiB", double(bytes) / MiB) : format("%.0f KiB", bytes / 1024.0);
}

std::string describe_errno(int error) {
    return std::generic_category().message(error);
}

std::string lower(std::string_view text) {
    std::string result(text);
    for (char& c : result) c = c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c;
    return result;
}

std::string_view trim(std::string_view text) {
    const char* blanks = " \t\r\n";
    const size_t first = text.find_first_not_of(blanks);
    return first == text.npos ? std::string_view() : text.substr(first, text.find_last_not_of(blanks) - first + 1);
}

std::vector<std::string_view> split(std::string_view text, char separator) {
    std::vector<std::string_view> fields;
    for (size_t end; (end = text.find(separator)) != text.npos; text.remove_prefix(end + 1)) {
        fields.push_back(text.substr(0, end));
    }
    fields.push_back(text);
    return fields;
}

// FNV-1a. It ends up in stored files, so it must never change.
uint64_t hash(std::string_view text) {
    uint64_t state = 0xcbf29ce484222325;
    for (unsigned char c : text) state = (state ^ c) * 0x100000001b3;
    return state;
}

}  // namespace moe
