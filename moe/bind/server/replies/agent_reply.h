// The answer to one request, in the form that its client needs. Upstream's own routes are left as they are.
#pragma once

#include "bind/server/replies/codex_compaction.h"
#include "bind/server/replies/text_completion.h"
#include "bind/server/requests/agent_tools.h"
#include "bind/server/requests/media.h"
#include "server-http.h"
#include "server-queue.h"

namespace moe {

class AgentReply {
public:
    AgentReply(task_response_type api, const json& request, std::string id, std::string model);

    // Answers a prompt that can never fit, without a wait in the queue, so that its client compacts.
    bool refuse(const server_task& task, int context, server_http_res& response);
    // The same for a text so far past the context that tokenizing it all would cost much memory.
    bool refuse_early(const json& prompt, const llama_vocab* vocabulary, int context, server_http_res& response);

    // Upstream holds the headers back until a slot is free. This gives up on that after a second.
    server_task_result_ptr first_result(server_response_reader& reader, const std::function<bool()>& gone);
    // The stream's text while there is no result to send.
    std::string opening(server_response_reader& reader);
    std::string heartbeat();
    // An event of the Responses API that holds the response as it is before any output.
    json response_event(const std::string& type, const char* status) const;
    // Null where upstream's own form is right.
    std::optional<std::string> failure(const json& error);
    // Takes a whole answer, or some of a stream's events.
    json translate(json result);

private:
    bool for_agents() const;
    void say_too_long(int tokens, int context, server_http_res& response);
    void name_stop_sequence(json& ending) const;
    json sign_of_life() const;
    void translate_response_event(json event, json& events);
    void translate_choice(json& choice);

    const task_response_type api_;
    const AgentTools tools_;
    const CodexCompaction codex_;
    std::optional<TextCompletion> text_;
    const json stops_;
    const bool streaming_;
    std::string id_;
    const std::string model_;
    int64_t last_event_ms_ = ggml_time_ms();
    std::set<std::string> custom_items_;
    std::map<std::pair<int, int>, json> custom_calls_;  // so far, by choice and call
};

}  // namespace moe
