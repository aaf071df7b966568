#include "bind/llama/pass/memory_mark.h"

#include "bind/llama/exactly.h"
#include "bind/upstream_size.h"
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

#define MOE_ASSERT_MEMORY_SIZE(type, bytes) \
    MOE_ASSERT_SIZE(type, bytes,            \
                    "keep() what a micro-batch changes, and see whether aside/ or sequence_state.cpp needs it")
MOE_ASSERT_MEMORY_SIZE(llama_kv_cells, 18584);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache, 432);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_context, 152);
MOE_ASSERT_MEMORY_SIZE(llama_memory_recurrent, 200);
MOE_ASSERT_MEMORY_SIZE(llama_memory_recurrent::mem_cell, 72);
MOE_ASSERT_MEMORY_SIZE(llama_memory_recurrent_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_iswa, 32);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_iswa_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsa, 46560);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsa_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsa_iswa, 32);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsa_iswa_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_msa, 46568);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_msa_context, 72);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid, 32);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid_iswa, 32);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid_iswa_context, 64);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid_idx, 47600);
MOE_ASSERT_MEMORY_SIZE(llama_memory_hybrid_idx_context, 1176);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsv4, 186288);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsv4_context, 1200);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsv4_raw_context, 144);
MOE_ASSERT_MEMORY_SIZE(llama_kv_cache_dsv4_comp_context, 72);

MemoryMark::MemoryMark(llama_memory_context_i& context) : context_(context) {
    add(&context);
}

template <class... Values>
void MemoryMark::keep(Values&... values) {
    (savers_.push_back([&values] { return [&values, saved = values] { values = saved; }; }), ...);
}

void MemoryMark::add(llama_memory_context_i* context) {
    const auto pair = [this](auto* both, const auto& first, const auto& second) {
        keep(both->i_next);
        add(first.get());
        add(second.get());
        micro_batches_ = &both->ubatches;
    };
    if (!context) return;
    if (auto* cells = exactly<llama_kv_cache_context>(context)) {
        keep(cells->i_cur, cells->kv->v_cells, cells->kv->v_heads);
        micro_batches_ = &cells->ubatches;
        overwrites_ |= cells->kv->n_swa > 0;
        if (cells->kv->n_swa > 0 && cells->kv->n_stream == 1 && !cells->kv->other) shared_.rings.push_back(cells);
    } else if (auto* recurrent = exactly<llama_memory_recurrent_context>(context)) {
        llama_memory_recurrent& memory = *recurrent->mem;
        keep(recurrent->i_next, memory.head, memory.used, memory.n, memory.rs_z, memory.rs_idx, memory.cells);
        micro_batches_ = &recurrent->ubatches;
        overwrites_ = true;
        shared_.recurrent = &memory;
    } else if (auto* windowed = exactly<llama_kv_cache_iswa_context>(context)) {
        pair(windowed, windowed->ctx_base, windowed->ctx_swa);
    } else if (auto* sparse = exactly<llama_kv_cache_dsa_context>(context)) {
        pair(sparse, sparse->ctx_mla, sparse->ctx_lid);
    } else if (auto* sparse_windowed = exactly<llama_kv_cache_dsa_iswa_context>(context)) {
        pair(sparse_windowed, sparse_windowed->ctx_dsa, sparse_windowed->ctx_swa);
    } else if (auto* blocks = exactly<llama_kv_cache_msa_context>(context)) {
        pair(blocks, blocks->ctx_base, blocks->ctx_idx);
    } else if (auto* hybrid = exactly<llama_memory_hybrid_context>(context)) {
        pair(hybrid, hybrid->ctx_attn, hybrid->ctx_recr);
    } else if (auto* hybrid_windowed = exactly<llama_memory_hybrid_iswa_context>(context)) {
        pair(hybrid_windowed, hybrid_windowed->ctx_attn, hybrid_windowed->ctx_recr);
    } else if (auto* indexed = exactly<llama_memory_hybrid_idx_context>(context)) {
        keep(indexed->i_cur, indexed->i_kpool);
        savers_.push_back([indexed] { return indexed->mem->mark_pools(); });
        shared_.pools = indexed;
        add(indexed->ctx_idx.get());
        pair(indexed, indexed->ctx_attn, indexed->ctx_recr);
    } else if (auto* compressing = exactly<llama_kv_cache_dsv4_context>(context)) {
        // Its plans are made for the whole batch, and each sequence has a ring of its own.
        llama_kv_cache_dsv4_raw_context& raw = *compressing->ctx_raw;
        keep(compressing->i_next, raw.i_next, raw.kv_swa->v_cells, raw.kv_swa->v_heads);
        keep(compressing->ctx_csa->i_cur, compressing->ctx_hca->i_cur, compressing->ctx_lid->i_cur);
        add(raw.ctx_base_mem.get());
        micro_batches_ = &compressing->ubatches;
        overwrites_ = true;
    } else {
        known_ = false;
    }
}

MemoryMark::Restore MemoryMark::save() const {
    std::vector<Restore> restorers;
    for (const auto& saver : savers_) restorers.push_back(saver());
    return [restorers = std::move(restorers)] {
        for (const Restore& restore : restorers) restore();
    };
}

bool MemoryMark::skip() {
    context_.apply();
    const llama_ubatch& batch = context_.get_ubatch();
    // Setting a graph's inputs uses up a rollback.
    for (uint32_t i = 0; shared_.recurrent && i < batch.n_seqs_unq; ++i)
        shared_.recurrent->set_rs_idx(batch.seq_id_unq[i], 0);
    return context_.next();
}

}  // namespace moe
