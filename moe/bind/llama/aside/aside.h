// A context runs other batches, its *guests*, in the middle of a long one.
#pragma once

#include <functional>

struct llama_context;

namespace moe {

class GuestMemory;

// Sets aside all that the context holds of its batch, calls `guests`, and puts it back. `memory` is null once the batch
// is over. False if the compute buffers were replaced meanwhile.
bool step_aside(llama_context& context, GuestMemory* memory, const std::function<void()>& guests);

}  // namespace moe
