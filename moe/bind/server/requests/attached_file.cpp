#include "bind/server/requests/attached_file.h"

#include <algorithm>

#include "base64.hpp"
#include "bind/server/memo.h"
#include "common.h"
#include "cpp-httplib/httplib.h"
#include "unicode.h"

namespace moe {
namespace {

std::string from_base64(std::string data) {
    const std::string given = data;
    for (const char* line_end : {"\r", "\n"}) string_replace_all(data, line_end, "");
    try {
        return base64::decode(data);
    } catch (const base64_error&) {
        return given;
    }
}

// Takes each byte that is not UTF-8 for Latin-1.
std::string as_utf8(const std::string& bytes) {
    std::string words;
    for (size_t at = 0; at < bytes.size();) {
        const utf8_parse_result next = common_parse_utf8_codepoint(bytes, at);
        const bool valid = next.status == utf8_parse_result::SUCCESS;
        words += valid ? bytes.substr(at, next.bytes_consumed) : common_unicode_cpt_to_utf8(uint8_t(bytes[at]));
        at += valid ? next.bytes_consumed : 1;
    }
    return words;
}

bool is_control(char byte) {
    return uint8_t(byte) < ' ' && !std::isspace(byte) && byte != '\x1B' && byte != '\b' && byte != '\a';
}

}  // namespace

AttachedFile::AttachedFile(const std::string& data, std::string type) : type_(std::move(type)) {
    const size_t comma = data.find(',');
    if (!string_starts_with(data, "data:") || comma == data.npos) {
        bytes_ = from_base64(data);
        return;
    }
    const std::string header = data.substr(5, comma - 5), rest = data.substr(comma + 1);
    type_ = header.substr(0, header.find(';'));
    bytes_ = string_ends_with(header, ";base64") ? from_base64(rest) : httplib::decode_uri_component(rest);
}

std::optional<std::string> AttachedFile::media_url() const {
    const std::string kind = type_.substr(0, type_.find('/'));
    // An SVG is text, and a TypeScript file is often labelled a video.
    if ((kind != "image" && kind != "audio" && kind != "video") || words()) return {};
    return "data:" + type_ + ";base64," + base64::encode(bytes_);
}

std::optional<std::string> AttachedFile::words() const {
    const std::string given = string_from_text_file(bytes_);
    if (type_ == "application/pdf" || string_starts_with(given, "%PDF-") ||
        std::any_of(given.begin(), given.end(), is_control))
        return {};
    std::string words = as_utf8(given);
    if (words != given) warn_once("a document is not UTF-8, so it is read as Latin-1", given);
    return words;
}

}  // namespace moe
