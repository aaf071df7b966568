#include "bind/llama/aside/guest_memory.h"

#include <utility>

#include "bind/llama/aside/recurrent_cells.h"
#include "llama-memory-hybrid-idx.h"

namespace moe {

GuestMemory::GuestMemory(llama_memory_context_i& batch) : mark_(batch) {
    std::set<llama_seq_id> hosts;
    for (const llama_ubatch& each : *mark_.micro_batches())
        hosts.insert(each.seq_id_unq, each.seq_id_unq + each.n_seqs_unq);
    for (llama_kv_cache_context* ring : mark_.shared().rings) rings_.emplace_back(*ring, hosts);
    if (mark_.shared().recurrent) set_apart(*mark_.shared().recurrent, hosts);
    if (mark_.shared().pools) hide_stale_pools(hosts);
}

// A batch would renew every sequence's pooled keys that an edit has spoilt. The others' are left to a later one.
void GuestMemory::hide_stale_pools(const std::set<llama_seq_id>& hosts) {
    auto& from = mark_.shared().pools->mem_idx_stale_batch;
    for (llama_seq_id sequence = 0; sequence < llama_seq_id(from.size()); ++sequence) {
        if (!hosts.count(sequence))
            stale_.emplace_back(sequence, std::exchange(from[sequence], llama_memory_hybrid_idx::POS_CLEAN));
    }
}

void GuestMemory::show_stale_pools() {
    for (const auto& [sequence, from] : std::exchange(stale_, {}))
        mark_.shared().pools->mem->mem_idx_stale_set(sequence, from);
}

void GuestMemory::to_guests() {
    hosts_ = mark_.save();
    if (guests_) {
        std::exchange(guests_, nullptr)();
    } else {
        while (mark_.skip()) {
        }
        show_stale_pools();
    }
    for (SharedRing& ring : rings_) ring.to_guests();
}

void GuestMemory::to_hosts() {
    for (SharedRing& ring : rings_) ring.to_hosts();
    guests_ = mark_.save();
    std::exchange(hosts_, nullptr)();
}

void GuestMemory::finish() {
    if (!guests_) return show_stale_pools();
    guests_();
    for (SharedRing& ring : rings_) ring.leave_to_guests();
}

}  // namespace moe
