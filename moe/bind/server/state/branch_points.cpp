#include "bind/server/state/branch_points.h"

#include <algorithm>

namespace moe {
namespace {

constexpr int kFewestSpared = 256;  // tokens that are worth a checkpoint
constexpr int kUnsettled = 4;       // a block's last tokens may merge with whatever follows it

// Of the last user message before the model first speaks.
std::vector<std::string> opening_blocks(const json& request) {
    std::vector<std::string> blocks;
    if (!request.contains("messages")) return blocks;
    for (const json& message : request.at("messages")) {
        const std::string role = json_value(message, "role", std::string());
        if (role == "assistant") break;
        if (role != "user") continue;
        blocks.clear();
        if (!message.contains("content") || !message.at("content").is_array()) continue;
        for (const json& part : message.at("content")) {
            // Templates may trim a message.
            std::string text = string_strip(json_value(part, "text", std::string()));
            if (!text.empty()) blocks.push_back(std::move(text));
        }
    }
    return blocks;
}

// The tokens of that message. Without a template's delimiters, they are looked for in the whole prompt.
std::pair<int, int> opening_range(const server_task& task) {
    std::pair range(0, task.n_tokens());
    for (const common_chat_msg_span& span : task.params.message_spans.spans) {
        if (span.role == COMMON_CHAT_ROLE_ASSISTANT) break;
        if (span.role == COMMON_CHAT_ROLE_USER) range = {int(span.pos), int(span.pos + span.len)};
    }
    return range;
}

// The token at which each block ends, for as many as the prompt holds word for word.
std::vector<int> find_ends(const std::vector<std::string>& blocks, const server_tokens& tokens,
                           std::pair<int, int> range, const llama_vocab* vocab) {
    std::string text;
    std::vector<size_t> offsets;  // after each token
    for (int i = range.first; i < range.second; ++i) {
        if (tokens[i] != LLAMA_TOKEN_NULL) text += common_token_to_piece(vocab, tokens[i]);
        offsets.push_back(text.size());
    }
    std::vector<int> ends;
    size_t offset = 0;
    for (const std::string& block : blocks) {
        if ((offset = text.find(block, offset)) == std::string::npos) break;
        offset += block.size();
        ends.push_back(range.first + int(std::upper_bound(offsets.begin(), offsets.end(), offset) - offsets.begin()));
    }
    return ends;
}

}  // namespace

void mark_branch_points(server_task& task, const json& request, const llama_vocab* vocab) {
    if (task.params.res_type == TASK_RESPONSE_TYPE_NONE || task.params.res_type == TASK_RESPONSE_TYPE_OAI_CMPL) return;
    std::vector<std::string> blocks = opening_blocks(request);
    if (blocks.size() < 2) return;
    blocks.pop_back();  // the user's words
    const std::pair<int, int> range = opening_range(task);
    const std::vector<int> ends = find_ends(blocks, task.tokens, range, vocab);
    if (ends.empty()) return;

    // One before the user's words, and one after the longest block: the short ones after that, with the date or the
    // state of the repository, change between conversations too.
    int after_longest = 0, longest = 0, start = range.first;
    for (const int end : ends) {
        if (end - start > longest) std::tie(after_longest, longest) = std::pair(end, end - start);
        start = end;
    }
    int last = range.first;
    for (const int end : {after_longest, ends.back()}) {
        if (end - last < kFewestSpared) continue;
        add_branch_point(task.params.message_spans, end - kUnsettled);
        last = end;
    }
}

// At the front, because upstream takes the last span for the last message.
void add_branch_point(common_chat_msg_spans& spans, int position) {
    spans.spans.insert(spans.spans.begin(), {COMMON_CHAT_ROLE_USER, size_t(position), 0});
}

bool is_branch_point(const common_chat_msg_spans& spans, int position) {
    return std::any_of(spans.spans.begin(), spans.spans.end(),
                       [&](const common_chat_msg_span& span) { return span.len == 0 && int(span.pos) == position; });
}

}  // namespace moe
