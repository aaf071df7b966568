#include "bind/llama/memory_parts.h"

#include "bind/llama/exactly.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsa.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache-msa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"

namespace moe {

void MemoryParts::add(llama_memory_i* memory) {
    const auto both = [this](const auto& first, const auto& second) {
        add(first.get());
        add(second.get());
    };
    if (!memory) return;
    if (auto* cache = exactly<llama_kv_cache>(memory)) {
        if (!cache->other)
            (cache->swa_type == LLAMA_SWA_TYPE_NONE || whole_window_ ? appended : windows).push_back(cache);
    } else if (auto* state = exactly<llama_memory_recurrent>(memory)) {
        recurrent = state;
    } else if (auto* windowed = exactly<llama_kv_cache_iswa>(memory)) {
        both(windowed->kv_base, windowed->kv_swa);
    } else if (auto* sparse = exactly<llama_kv_cache_dsa>(memory)) {
        both(sparse->kv_mla, sparse->kv_lid);
    } else if (auto* sparse_windowed = exactly<llama_kv_cache_dsa_iswa>(memory)) {
        both(sparse_windowed->kv_dsa, sparse_windowed->kv_swa);
    } else if (auto* blocks = exactly<llama_kv_cache_msa>(memory)) {
        both(blocks->kv_base, blocks->kv_idx);
    } else if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) {
        both(hybrid->mem_attn, hybrid->mem_recr);
    } else if (auto* hybrid_windowed = exactly<llama_memory_hybrid_iswa>(memory)) {
        both(hybrid_windowed->mem_attn, hybrid_windowed->mem_recr);
    } else if ((indexed = exactly<llama_memory_hybrid_idx>(memory))) {
        both(indexed->mem_attn, indexed->mem_recr);
        add(indexed->mem_idx.get());
    } else if (!(compressing = exactly<llama_kv_cache_dsv4>(memory))) {
        known = false;
    }
}

bool can_rewind(llama_memory_i* memory) {
    return memory && MemoryParts(memory, false).known;
}

std::unordered_set<const ggml_tensor*> appended_tensors(llama_memory_i* memory) {
    const MemoryParts parts(memory, false);
    std::vector<llama_kv_cache*> caches = parts.appended;
    if (const auto* rows = parts.compressing) caches = {rows->get_csa(), rows->get_hca(), rows->get_lid()};
    std::unordered_set<const ggml_tensor*> tensors;
    for (const llama_kv_cache* cache : caches) {
        if (parts.indexed && cache == parts.indexed->mem_idx.get()) continue;  // its pooled keys are renewed
        for (const auto& layer : cache->layers) tensors.insert({layer.k, layer.v});
    }
    return tensors;
}

}  // namespace moe
