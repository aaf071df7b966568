// A request that names the tools which the model may call. Upstream knows only "auto", "required" and "none".
#pragma once

#include "chat.h"

namespace moe {

// For a chat completion's request, whose tools are plain functions by now. The names travel in it.
void make_tool_choice_plain(common_json& request);
std::vector<common_chat_tool> chosen_tools(const common_json& request, const std::vector<common_chat_tool>& tools);

}  // namespace moe
