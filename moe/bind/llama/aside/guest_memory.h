// The memory as a batch's guests see it: as if the batch were over, with all its cells taken.
//
// A guest therefore gets the cells and the bits that it would get after the batch, and the batch those that it would
// get alone. The two views of the bookkeeping take turns, and the guests' is the one that remains.
#pragma once

#include <deque>

#include "bind/llama/aside/shared_ring.h"
#include "bind/llama/pass/memory_mark.h"

namespace moe {

class GuestMemory {
public:
    // Before the batch's first micro-batch is applied. Its kind of memory must be one that a mark knows.
    explicit GuestMemory(llama_memory_context_i& batch);
    // After its last, or its failure.
    void finish();

    // Between micro-batches, with the devices idle.
    void to_guests();
    void to_hosts();

private:
    void hide_stale_pools(const std::set<llama_seq_id>& hosts);
    void show_stale_pools();

    MemoryMark mark_;
    std::deque<SharedRing> rings_;
    std::vector<std::pair<llama_seq_id, llama_pos>> stale_;
    MemoryMark::Restore hosts_, guests_;
};

}  // namespace moe
