#pragma once

#include "server-task.h"

namespace moe {

// Upstream's process_mtmd_prompt, but in a conversation a note stands in for a file that cannot be decoded.
server_tokens tokenize_with_media(task_response_type api, mtmd_context* projector, const std::string& prompt,
                                  const std::vector<raw_buffer>& files, const mtmd_helper_init_opt& options,
                                  bool only_count = false);

}  // namespace moe
