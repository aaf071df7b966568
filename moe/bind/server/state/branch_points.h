// Places inside a conversation's opening message where another conversation may part from it. An agent puts what it
// knows of the project there, in blocks ahead of the user's words. Recurrent or window state can be resumed only from
// a checkpoint, and upstream takes those where a message starts.
#pragma once

#include "server-task.h"

namespace moe {

// Adds them to the task's spans as user messages of no length. `request` is in the form of a chat completion.
void mark_branch_points(server_task& task, const json& request, const llama_vocab* vocab);

void add_branch_point(common_chat_msg_spans& spans, int position);

// True if a checkpoint is due there, however near the last one is.
bool is_branch_point(const common_chat_msg_spans& spans, int position);

}  // namespace moe
