// A sliding window's cells are a ring that all sequences share. A batch that has stepped aside has yet to read and
// write some of them in its later layers, though for its guests they are free. Those that a guest takes therefore have
// two contents, of which one waits in RAM.
#pragma once

#include <set>
#include <string>

#include "llama-kv-cache.h"

namespace moe {

class SharedRing {
public:
    // Before the batch's first micro-batch is applied.
    SharedRing(llama_kv_cache_context& batch, const std::set<llama_seq_id>& hosts);
    ~SharedRing() { cache_.moe_taking = nullptr; }

    void to_guests();
    void to_hosts();
    // For good, once the batch is over.
    void leave_to_guests() { exchange(); }

private:
    struct Content {
        std::vector<uint32_t> cells;
        std::string bytes;
    };

    Content get(std::vector<uint32_t> cells) const;
    void set(const Content& content);
    void exchange();

    llama_kv_cache& cache_;
    std::vector<bool> only_hosts_;  // by cell: the batch needs it, and no guest has taken it yet
    std::vector<Content> waiting_;
};

}  // namespace moe
