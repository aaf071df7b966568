#include "bind/server/requests/attachments.h"

#include "bind/server/memo.h"
#include "bind/server/requests/attached_file.h"
#include "common.h"

namespace moe {
namespace {

bool is_one_of(const std::string& type, const std::set<std::string>& types) {
    return types.count(type);
}

bool upstream_takes(const Json& part, Api api, const Json& holder) {
    const std::string type = text(part, "type");
    const bool from_model = text(holder, "role") == "assistant";
    if (api == Api::Chat)
        return is_one_of(type, {"text", "tool_reference", "image_url", "input_audio", "input_video", "video_url"});
    if (api == Api::Responses)
        return type == "input_text" ||
               (from_model ? type == "output_text" : type == "input_image" && field(part, "image_url").is_string());
    if (type == "image") return is_one_of(text(field(part, "source"), "type"), {"base64", "url"});
    if (!holder.contains("role")) return is_one_of(type, {"text", "tool_reference"});
    return is_one_of(type, {"text", "thinking", "tool_use", "tool_result"});
}

// Turns parts into those of one API.
class PlainParts {
public:
    PlainParts(Api api, bool may_hold_media) : api_(api), may_hold_media_(may_hold_media) {}

    void add(const Json& part) {
        const std::string type = text(part, "type");
        if (part.is_string()) return add_text(part);
        if (type.empty())
            throw std::invalid_argument("a part of a message needs a 'type': " + excerpt(part.dump_safe()));
        if (type == "refusal") return add_text(text(part, "refusal"));
        if (type == "redacted_thinking") return note_encrypted_reasoning();
        if (type == "document" || type == "search_result") return add_document(part);
        if (type == "image") return add_image(field(part, "source"));
        if (type == "file" || type == "input_file") return add_file(part.value("file", part));
        if (type == "input_audio") return add_recording(part.value("input_audio", part));
        if (type == "input_image") return add_link("an image", part);
        add_text(is_one_of(type, {"text", "input_text", "output_text"}) ? text(part, "text") : describe_unknown(part));
    }

    Json parts = Json::array();

private:
    // What one block becomes stays one part: templates join parts in different ways.
    void add_text(const std::string& words) {
        if (!parts.empty() && parts.back().contains("text"))
            parts.back()["text"] = text(parts.back(), "text") + "\n" + words;
        else
            parts.push_back(text_part(words, api_ == Api::Responses ? "input_text" : "text"));
    }

    void add_media(const std::string& url) {
        if (!may_hold_media_) return add_text(note_for("a media file", "this message can hold only text", url));
        if (api_ == Api::Chat) parts.push_back({{"type", "image_url"}, {"image_url", {{"url", url}}}});
        if (api_ == Api::Responses) parts.push_back({{"type", "input_image"}, {"image_url", url}});
        if (api_ == Api::Messages) parts.push_back({{"type", "image"}, {"source", {{"type", "url"}, {"url", url}}}});
    }

    void add_link(const std::string& thing, const Json& fields) {
        for (const char* key : {"url", "file_url", "file_id"}) {
            if (const std::string link = text(fields, key); !link.empty())
                return add_text(note_for(thing, "only a reference to it was sent", link) + " " + excerpt(link));
        }
        add_text(note_for(thing, "its content was not sent", ""));
    }

    void add_content(const std::string& thing, const AttachedFile& file) {
        if (const std::optional<std::string> url = file.media_url()) return add_media(*url);
        const std::optional<std::string> words = file.words();
        add_text(words ? *words : note_for(thing, "it is not plain text", file.bytes(), file.type()));
    }

    void open_document(const std::vector<std::pair<const char*, std::string>>& labels) {
        std::string tag = "<document";
        for (const auto& [label, value] : labels)
            if (!value.empty()) tag += std::string(" ") + label + "=" + Json(value).dump_safe();
        add_text(tag + ">");
    }

    // OpenAI's.
    void add_file(const Json& file) {
        const std::string name = text(file, "filename"), data = text(file, "file_data");
        const std::string thing = name.empty() ? "a file" : "the file " + excerpt(name);
        if (data.empty()) return add_link(thing, file);
        open_document({{"title", name}});
        add_content(thing, AttachedFile(data, ""));
        add_text("</document>");
    }

    void add_recording(const Json& audio) {
        if (text(audio, "data").empty()) return add_link("a recording", audio);
        add_media("data:audio/" + text(audio, "format") + ";base64," + text(audio, "data"));
    }

    // Anthropic's.
    void add_image(const Json& source) {
        if (text(source, "type") == "base64") return add_content("an image", file_in(source));
        text(source, "type") == "url" ? add_media(text(source, "url")) : add_link("an image", source);
    }

    void add_document(const Json& block) {
        const Json& source = field(block, "source");
        const std::string title = text(block, "title"), kind = text(source, "type");
        const std::string thing = title.empty() ? "a document" : "the document " + excerpt(title);
        open_document({{"title", title}, {"source", text(block, "source")}, {"context", text(block, "context")}});
        const Json& content = field(block.contains("content") ? block : source, "content");
        if (kind == "text") {
            add_text(text(source, "data"));
        } else if (kind == "base64") {
            add_content(thing, file_in(source));
        } else if (content.is_array() || content.is_string()) {
            for (const Json& part : content) add(part);
        } else {
            add_link(thing, source);
        }
        add_text("</document>");
    }

    static AttachedFile file_in(const Json& source) { return {text(source, "data"), text(source, "media_type")}; }

    const Api api_;
    const bool may_hold_media_;
};

// Encoded bytes would fill the context and tell the model nothing.
void elide_bytes(Json& value) {
    constexpr size_t kLongestWord = 256;
    if (value.is_object() || value.is_array()) {
        for (Json& each : value) elide_bytes(each);
    } else if (value.is_string()) {
        const std::string words = value;
        if (words.size() > kLongestWord && words.find_first_of(" \n") == words.npos)
            value = string_format("[%zu characters of encoded data]", words.size());
    }
}

}  // namespace

void make_parts_plain(Json& holder, const std::string& key, Api api) {
    if (list(holder, key).empty()) return;
    const bool may_hold_media = api != Api::Responses || text(holder, "role") != "assistant";
    Json parts = Json::array();
    for (Json& part : holder.at(key)) {
        if (key == "system" ? text(part, "type") == "text" : upstream_takes(part, api, holder)) {
            parts.push_back(std::move(part));
            continue;
        }
        PlainParts plain(api, may_hold_media && key != "system");
        plain.add(part);
        parts.insert(plain.parts);
    }
    holder[key] = std::move(parts);
}

std::string describe_unknown(const Json& block) {
    warn_once("the type " + excerpt(text(block, "type")) +
              " is unknown, so the model reads it as JSON, less any encoded data");
    Json shown = block;
    shown.erase("cache_control");  // it moves from turn to turn
    elide_bytes(shown);
    return shown.dump_safe();
}

void note_encrypted_reasoning() {
    warn_once("encrypted reasoning is left out: no local model can read it");
}

std::string note_for(const std::string& thing, const std::string& cause, const std::string& content,
                     const std::string& detail) {
    warn_once("a note stands in for " + thing + ": " + cause + (detail.empty() ? "" : " (" + excerpt(detail) + ")"),
              content);
    return "[Not shown: " + thing + ", because " + cause + ".]";
}

}  // namespace moe
