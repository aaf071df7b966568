// The caches that a context's memory is made of.
#pragma once

#include <unordered_set>
#include <vector>

struct ggml_tensor;
struct llama_memory_i;
class llama_kv_cache;
class llama_kv_cache_dsv4;
class llama_memory_recurrent;
class llama_memory_hybrid_idx;

namespace moe {

struct MemoryParts {
    // The window of a sliding-window model counts as appended to if it is kept whole.
    MemoryParts(llama_memory_i* memory, bool whole_window) : whole_window_(whole_window) { add(memory); }

    std::vector<llama_kv_cache*> appended, windows;
    llama_memory_recurrent* recurrent = nullptr;
    llama_memory_hybrid_idx* indexed = nullptr;
    llama_kv_cache_dsv4* compressing = nullptr;  // its rows stand for several tokens each
    bool known = true;                           // it has no other part

    // Whether its state can be saved a range of positions at a time.
    bool divisible() const { return known && !compressing; }

private:
    void add(llama_memory_i* memory);

    const bool whole_window_;
};

// Whether a MemoryMark can take its batches back.
bool can_rewind(llama_memory_i* memory);
// The keys and values to which tokens are only added.
std::unordered_set<const ggml_tensor*> appended_tensors(llama_memory_i* memory);

}  // namespace moe
