// What pymoe/native/server_library.py calls. Each that can fail returns JSON, or null with the cause in the first.
#pragma once

#include "bind/python/reply.h"

extern "C" {

const char* pymoe_server_error();

// As config/options.h has it.
const char* pymoe_describe_flags();
// As config/repository.h has it. `names` ends with a null.
const char* pymoe_choose_files(const char* const* names, const char* tag, const char* file);
int pymoe_is_model_file(const char* name);

// Returns what the template can do.
const char* pymoe_chat_format_open(const llama_model* model, server_chat_params** format);
void pymoe_chat_format_free(server_chat_params* format);

// Returns the prompt as `plain`, and as `marked` where its messages quote control tokens.
const char* pymoe_chat_render(const llama_model* model, const server_chat_params* format, const char* request);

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
