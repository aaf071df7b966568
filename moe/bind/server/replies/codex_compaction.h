// Codex ends its turn at any error and at `response.incomplete`, and later sends the same again. It compacts only
// when a completed response reports more tokens than its window has.
#pragma once

#include "bind/server/json_fields.h"

namespace moe {

class CodexCompaction {
public:
    // Takes the request as a chat completion's. It does nothing for another client's.
    explicit CodexCompaction(const Json& request);

    // False once there is nothing left to compact, or Codex would loop.
    bool can_ask() const { return kind_ == "turn" && has_history_; }
    // The cells to keep free for a summary. Codex drops its oldest items for as long as that request is refused.
    int room_for_summary(int context) const;

    // Makes a `response.completed` event's response ask for it.
    void ask(Json& response) const;
    // Takes any event, and changes one that says that the context ran out in mid-reply.
    void go_on_after_full_context(Json& event) const;

private:
    std::string kind_;
    bool has_history_ = false;
};

}  // namespace moe
