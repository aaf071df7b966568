// Upstream knows text and media. Any other part of a message becomes one of those: its words, or else a note.
#pragma once

#include "bind/server/json_fields.h"

namespace moe {

enum class Api { Chat, Responses, Messages };

// Changes the list under `key`, if there is one, to parts that upstream takes in that API.
void make_parts_plain(Json& holder, const std::string& key, Api api);

// A block or an item of a kind that is unknown here, as text.
std::string describe_unknown(const Json& block);

// What the model reads in place of a thing. It is logged once for each `content`, with the `detail`.
std::string note_for(const std::string& thing, const std::string& cause, const std::string& content,
                     const std::string& detail = "");

// Only in the log: the model would take a note among its own words for an example.
void note_encrypted_reasoning();

inline Json text_part(const std::string& words, const char* type = "text") {
    return {{"type", type}, {"text", words}};
}

}  // namespace moe
