#pragma once

#include "chat.h"

namespace moe {

// Many templates refuse, or drop, every system message but the first. For those, the others become text of their
// neighbours, so that what came before still renders the same.
void fit_system_messages(common_chat_templates_inputs& inputs, const common_chat_templates* templates,
                         const llama_vocab* vocabulary);

}  // namespace moe
