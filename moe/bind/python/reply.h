// One reply outside the server, by the server's own code: its request's template, grammar, samplers and parser.
#pragma once

#include "sampling.h"
#include "server-common.h"

namespace moe {

// The model's chat template, as a server without flags would use it.
server_chat_params chat_format_of(const llama_model& model);
// Renders a chat completion's body into the session, and returns the fields for its samplers. Throws if it is bad.
json open_chat(const llama_model& model, const server_chat_params& format, json request, common_chat_session& session);

class Reply {
public:
    // `request` is a chat completion's body. Without a format only its samplers count. Throws if it is bad.
    Reply(const llama_model& model, const server_chat_params* format, json request);

    std::string prompt() const { return session_.prompt().str(); }
    // For the penalties.
    void accept_prompt(const llama_tokens& tokens);
    llama_token sample(llama_context& context);
    // Parses what can no longer be part of a stop string. False once there has been one.
    bool add(llama_token token);
    void finish() { session_.finish(held_); }
    const common_chat_msg& message() const { return session_.msg(); }

private:
    const llama_vocab* const vocabulary_;
    common_chat_session session_;
    common_sampler_ptr sampler_;
    std::set<llama_token> shown_;  // control tokens that the parser needs
    std::vector<std::string> stops_;
    common_chat_input held_;
};

}  // namespace moe
