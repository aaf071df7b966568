// Each field of the APIs is honoured, is harmless to ignore, or is refused. These do what upstream does not.
#pragma once

#include "json.h"

namespace moe {

// Each drops the nulls, refuses what cannot be honoured, and leaves the rest in a form that upstream takes.
void settle_chat_fields(common_json& request);
void settle_responses_fields(common_json& request);
void settle_messages_fields(common_json& request);
void settle_completion_fields(common_json& request);

}  // namespace moe
