#pragma once

#include "bind/server/state/slot_state.h"
#include "conversations/seat.h"
#include "platform/platform.h"

namespace moe {

// Writes a slot's state to scratch files. `prompt` is the slot's own, which a restore fills again. Throws an Error.
std::unique_ptr<Parked> park_slot(Environment& environment, const Contexts& contexts, int slot, server_prompt& prompt);

}  // namespace moe
