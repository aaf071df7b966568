// The caches that a context's memory is made of.
#pragma once

#include <vector>

struct llama_memory_i;
class llama_kv_cache;
class llama_memory_recurrent;
class llama_memory_hybrid_idx;

namespace moe {

struct MemoryParts {
    // The window of a sliding-window model counts as appended to if it is kept whole.
    MemoryParts(llama_memory_i* memory, bool whole_window) : whole_window_(whole_window) { add(memory); }

    std::vector<llama_kv_cache*> appended, windows;
    llama_memory_recurrent* recurrent = nullptr;
    llama_memory_hybrid_idx* indexed = nullptr;
    bool divisible = true;  // it has no other part

private:
    void add(llama_memory_i* memory);

    const bool whole_window_;
};

}  // namespace moe
