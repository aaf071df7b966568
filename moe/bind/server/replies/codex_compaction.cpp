#include "bind/server/replies/codex_compaction.h"

#include <algorithm>

#include "log.h"

namespace moe {
namespace {

constexpr int kBeyondAnyWindow = 1'000'000'000;  // Codex may believe in a larger one than the server has
constexpr int kLongestSummary = 4096;

}  // namespace

CodexCompaction::CodexCompaction(const Json& request) {
    if (field(request, "stream") != true) return;
    kind_ =
        text(Json::parse_no_throw(text(field(request, "client_metadata"), "x-codex-turn-metadata")), "request_kind");
    const Json& messages = list(request, "messages");
    has_history_ = std::any_of(messages.begin(), messages.end(), [](const Json& message) {
        return text(message, "role") == "assistant" || text(message, "role") == "tool";
    });
}

int CodexCompaction::room_for_summary(int context) const {
    return kind_ == "compaction" && has_history_ ? std::min(kLongestSummary, context / 8) : 0;
}

void CodexCompaction::ask(Json& response) const {
    LOG_WRN("request: the context is full, so Codex is told to compact\n");
    response["end_turn"] = false;
    if (!response.contains("output")) response["output"] = Json::array();
    if (!response.contains("usage")) response["usage"] = Json{{"input_tokens", 0}, {"output_tokens", 0}};
    response["usage"]["total_tokens"] = kBeyondAnyWindow;
}

void CodexCompaction::go_on_after_full_context(Json& event) const {
    if (!can_ask() && kind_ != "compaction") return;
    if (field(field(field(field(event, "data"), "response"), "incomplete_details"), "context_full") != true) return;
    event["event"] = "response.completed";
    event["data"]["type"] = "response.completed";
    Json& response = event["data"]["response"];
    response["status"] = "completed";
    response.erase("incomplete_details");
    if (can_ask()) return ask(response);
    LOG_WRN("request: the context ran out in Codex's summary, which it gets as it is\n");
}

}  // namespace moe
