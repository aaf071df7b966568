// What pymoe/api/native_reply.py calls. Each that can fail returns JSON, or null with the cause in pymoe_reply_error().
#pragma once

#include "bind/chat/reply.h"

extern "C" {

const char* pymoe_reply_error();

// Returns what the template can do.
const char* pymoe_chat_format_open(const llama_model* model, server_chat_params** format);
void pymoe_chat_format_free(server_chat_params* format);

// Returns the request, with the control tokens in each of its "texts" marked as text.
const char* pymoe_quote_texts(const llama_model* model, const char* request);

// Returns the prompt, with such marks.
const char* pymoe_reply_open(const llama_model* model, const server_chat_params* format, const char* request,
                             moe::Reply** reply);
void pymoe_reply_free(moe::Reply* reply);
const char* pymoe_reply_accept_prompt(moe::Reply* reply, const char* tokens);
const char* pymoe_reply_sample(moe::Reply* reply, llama_context* context);
// These two return the message so far.
const char* pymoe_reply_add(moe::Reply* reply, llama_token token);
const char* pymoe_reply_finish(moe::Reply* reply);
}
