// What upstream's patched server calls so that it takes agents' requests, in the order in which a request meets them.
// Each leaves alone what upstream already answers well.
#pragma once

#include "chat.h"
#include "json.h"

struct server_chat_params;
struct server_task_result_cmpl_final;

namespace moe {

// Each gives a request of its API that upstream accepts, and of which it drops nothing.
common_json plain_responses_request(common_json request);
common_json plain_messages_request(common_json request);
void make_chat_request_plain(common_json& request);
common_json plain_completion_request(common_json request, const llama_vocab* vocabulary, bool suffix_first);
common_json plain_raw_request(common_json request);
void check_embedding_fields(const common_json& request, const llama_model* model);

// Has `load` take each part of a message. A note stands in for one that it refuses.
using MediaFiles = std::vector<std::vector<uint8_t>>;
using MediaLoader = void (*)(common_json& parts, const server_chat_params& options, MediaFiles& files);
void load_media(MediaLoader load, common_json& content, const server_chat_params& options, MediaFiles& files);

// A history can end in several of the model's messages, or in calls that were never run. Upstream refuses both.
void fit_last_messages(std::vector<common_chat_msg>& messages);

// Replaces an effort that the template lacks by the nearest that it has, wherever it was asked for.
void fit_reasoning_effort(common_json& request, common_chat_templates_inputs& inputs, const common_json& capabilities);

// Many templates refuse, or drop, every system message but the first. For those, the others become text of their
// neighbours, so that what came before still renders the same.
void fit_system_messages(common_chat_templates_inputs& inputs, const common_chat_templates* templates);
// Some refuse two messages in a row from the user's side, or drop a tool's result that comes in parts.
void fit_message_shapes(common_chat_templates_inputs& inputs, const common_chat_templates* templates);
// Most take a call's arguments only as a JSON object, which those of a call that was cut off are not.
void fit_call_arguments(common_chat_templates_inputs& inputs, const common_chat_templates* templates);
// Takes from each tool's schema what the template or the grammar cannot.
void fit_tool_schemas(common_chat_templates_inputs& inputs, const common_chat_templates* templates,
                      const llama_vocab* vocabulary);

// Renders the prompt, in which quoted control tokens are marked, and holds the reply to the choice of tools.
common_chat_session open_session(const common_json& request, common_chat_templates_inputs& inputs,
                                 const common_chat_templates* templates, const llama_vocab* vocabulary,
                                 const common_chat_session_params& params);

// In a handler of an error from rendering a request: the same would fail again, so it must not invite a retry.
[[noreturn]] void refuse_request();

// Parses a reply's last text. A failure waits in the message for `require_parsed`, which forgives it if the reply was
// cut.
common_chat_msg finish_reply(common_chat_session& session, const common_chat_input& last);
void require_parsed(const server_task_result_cmpl_final& result);
// Makes a whole reply, or a stream's last events, say that it was cut short and why.
common_json mark_if_cut(const server_task_result_cmpl_final& result, common_json reply);

}  // namespace moe
