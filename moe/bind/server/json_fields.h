// Reading a client's JSON, where any field may be missing or of another type.
#pragma once

#include "json.h"

namespace moe {

using Json = common_json;

inline const Json& field(const Json& object, std::string_view name) {
    static const Json absent;
    const std::string key(name);
    return object.is_object() && object.contains(key) ? object.at(key) : absent;
}

inline std::string text(const Json& object, const std::string& key) {
    return field(object, key).is_string() ? object.at(key).get<std::string>() : "";
}

inline const Json& list(const Json& object, std::string_view key) {
    static const Json empty = Json::array();
    const Json& found = field(object, key);
    return found.is_array() ? found : empty;
}

// To change in place. None where there is no such list.
inline std::vector<Json*> members(Json& object, const std::string& key) {
    std::vector<Json*> found;
    for (size_t i = 0; i < list(object, key).size(); ++i) found.push_back(&object.at(key).at(i));
    return found;
}

// A client's words for a log line or a note: short, and on one line.
inline std::string excerpt(const std::string& words) {
    constexpr size_t kLongest = 200;
    return Json(words.size() > kLongest ? words.substr(0, kLongest) + "..." : words).dump_safe();
}

}  // namespace moe
