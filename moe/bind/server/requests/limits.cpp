#include "bind/server/requests/limits.h"

#include "bind/server/json_fields.h"
#include "server-common.h"

namespace moe {
namespace {

constexpr size_t kMostText = 16 << 20, kMostValues = 2'000'000, kMostKeys = 10'000, kDeepest = 128;
constexpr size_t kMostTools = 2'048, kMostMessages = 20'000, kMostPrompts = 10'000, kMostStops = 1'000;
constexpr size_t kMostSchemaValues = 20'000, kMostAlternatives = 10'000, kLongestName = 1'024;

void require_at_most(size_t count, size_t most, const std::string& whose, const char* things) {
    if (count > most)
        throw std::invalid_argument(
            string_format("%s has more than %zu %s, which is the limit", whose.c_str(), most, things));
}

// The most strings, objects and lists in a list at the top of a request. Numbers there are a prompt's tokens.
std::pair<size_t, const char*> most_items(std::string_view key) {
    if (key == "tools") return {kMostTools, "tools"};
    if (key == "messages" || key == "input") return {kMostMessages, "messages or inputs"};
    if (key == "prompt" || key == "content" || key == "documents" || key == "texts")
        return {kMostPrompts, "prompts or documents"};
    if (key == "stop" || key == "stop_sequences") return {kMostStops, "stop strings"};
    return {SIZE_MAX, ""};
}

// Each byte of these costs far more than one of a prompt. A pattern is compiled by recursion.
size_t most_bytes(std::string_view key) {
    return key == "grammar_triggers" ? 4 << 10 : key == "logit_bias" ? 1 << 20 : SIZE_MAX;
}

bool is_encoded_file(std::string_view key, std::string_view value) {
    const bool may_be =
        key == "data" || key == "url" || key == "image_url" || key == "file_data" || key == "multimodal_data";
    return may_be && value.find(' ') == value.npos;
}

size_t end_of_string(std::string_view body, size_t start) {
    for (size_t end = start; (end = body.find('"', end)) != body.npos; ++end) {
        if ((end - body.find_last_not_of('\\', end - 1)) % 2) return end;  // after no backslash, or pairs of them
    }
    return body.size();
}

// Returns the bytes that are not encoded files. What is not JSON is left for the parser to refuse.
size_t scan(std::string_view body) {
    struct Open {
        size_t keys = 0, items = 0;
    };
    std::vector<Open> open;
    std::string_view last_string, key, top_key;
    size_t values = 0, text = body.size(), top_start = 0;
    for (size_t at = 0; (at = body.find_first_of("\"{}[],:", at)) != body.npos; ++at) {
        const char sign = body[at];
        if (open.size() == 2 && !open[1].keys && (sign == '"' || sign == '{' || sign == '[')) {
            const auto [most, things] = most_items(top_key);
            require_at_most(++open[1].items, most, "the request", things);
        }
        if (open.size() > 1 && at - top_start > most_bytes(top_key))
            require_at_most(at - top_start, most_bytes(top_key), "'" + std::string(top_key) + "'", "bytes");
        if (sign == '"') {
            const size_t start = at + 1;
            last_string = body.substr(start, (at = end_of_string(body, start)) - start);
            text -= is_encoded_file(key, last_string) ? last_string.size() : 0;
        } else if (sign == ':' && !open.empty()) {
            require_at_most(++open.back().keys, kMostKeys, "an object in the request", "keys");
            key = last_string;
            if (open.size() == 1) top_key = key, top_start = at;
        } else if (sign == '}' || sign == ']') {
            open.resize(open.size() - !open.empty());
        } else {
            require_at_most(++values, kMostValues, "the request", "values");
            open.resize(open.size() + (sign != ','));
            require_at_most(open.size(), kDeepest, "the request", "levels of nesting");
        }
    }
    return text;
}

// Upstream writes out each definition that a value's anyOf, oneOf or allOf names, and each that those name.
class Schema {
public:
    Schema(const Json& root, const std::string& whose) : root_(root), whose_(whose) {}

    void check(const Json& node) {
        require_at_most(++values_, kMostSchemaValues, whose_, "values");
        if (!node.is_object() && !node.is_array()) return;
        alternatives(node, 0);
        for (const auto& [name, each] : node.items()) {
            require_at_most(name.size(), kLongestName, whose_, "bytes in one name");
            check(each);
        }
    }

private:
    size_t alternatives(const Json& node, size_t depth) {
        if (!node.is_object()) return 1;
        require_at_most(depth, kDeepest, whose_, "references and choices within each other");
        if (const auto [known, is_new] = counts_.emplace(&node, 0); !is_new) return known->second;
        require_at_most(counts_.size(), kMostSchemaValues, whose_, "values");
        size_t count = node.contains("$ref") ? alternatives(target_of(text(node, "$ref")), depth + 1) : 0;
        const bool is_cycle = node.contains("$ref") && !count;
        for (const char* key : {"anyOf", "oneOf", "allOf"}) {
            for (const Json& each : list(node, key)) count += alternatives(each, depth + 1);
        }
        require_at_most(count, kMostAlternatives, whose_,
                        "alternatives for one value, with its references written out");
        return counts_[&node] = std::max<size_t>(count, !is_cycle);
    }

    const Json& target_of(const std::string& reference) const {
        const Json* node = &root_;
        for (const std::string& step : string_split<std::string>(reference, '/')) {
            const size_t place = strtoul(step.c_str(), nullptr, 10);
            if (step != "#") node = node->is_array() && place < node->size() ? &node->at(place) : &field(*node, step);
        }
        return *node;
    }

    const Json& root_;
    const std::string& whose_;
    std::map<const Json*, size_t> counts_;
    size_t values_ = 0;
};

}  // namespace

server_http_res_ptr answer_within_limits(const server_http_context::handler_t& handler,
                                         const server_http_req& request) {
    if (scan(request.body) <= kMostText) return handler(request);
    // No context holds so much, and these are the words on which clients compact.
    const std::string cause = string_format(
        "prompt is too long: the request has more than %zu MiB of text, which is the limit (context_length_exceeded)",
        kMostText >> 20);
    auto refusal = std::make_unique<server_http_res>();
    refusal->status = 400;
    refusal->data = safe_json_to_str({{"error", format_error_response(cause, ERROR_TYPE_EXCEED_CONTEXT_SIZE)}});
    return refusal;
}

void check_tool_count(size_t count) {
    require_at_most(count, kMostTools, "the request", "tools");
}

void check_schema(const Json& schema, const std::string& whose) {
    Schema(schema, whose).check(schema);
}

}  // namespace moe
