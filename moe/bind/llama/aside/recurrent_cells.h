// A micro-batch gathers its sequences' recurrent state in neighbouring cells, layer by layer, and moves whatever lies
// in between. Halfway through that, no guest could find its own.
#pragma once

#include <set>

#include "llama.h"

class llama_memory_recurrent;

namespace moe {

// Gives each of them a cell of its own, side by side, so that their batch touches no other.
void set_apart(llama_memory_recurrent& memory, const std::set<llama_seq_id>& hosts);

}  // namespace moe
