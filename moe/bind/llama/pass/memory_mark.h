// Takes a batch's memory context back to an earlier micro-batch, so that each gets the same cells and the same view
// every time that it is built. Only the bookkeeping goes back: what the layers have written stays.
#pragma once

#include <functional>
#include <vector>

#include "llama-batch.h"

struct llama_memory_context_i;
class llama_kv_cache_context;
class llama_memory_hybrid_idx_context;
class llama_memory_recurrent;

namespace moe {

class MemoryMark {
public:
    using Restore = std::function<void()>;
    // Those in which one sequence's batch can touch another's state. The last two may be null.
    struct Shared {
        std::vector<llama_kv_cache_context*> rings;
        llama_memory_recurrent* recurrent = nullptr;
        llama_memory_hybrid_idx_context* pools = nullptr;
    };

    explicit MemoryMark(llama_memory_context_i& context);

    // Null for a kind of memory that cannot go back.
    const std::vector<llama_ubatch>* micro_batches() const { return known_ ? micro_batches_ : nullptr; }
    // Whether later tokens destroy earlier ones' state, as in recurrent and sliding-window layers.
    bool overwrites() const { return overwrites_; }
    const Shared& shared() const { return shared_; }
    // Before a micro-batch is applied. Copies the bookkeeping, which the result puts back.
    [[nodiscard]] Restore save() const;
    // Does the next micro-batch's bookkeeping alone. False after the last.
    bool skip();

private:
    void add(llama_memory_context_i* context);
    template <class... Values>
    void keep(Values&... values);

    llama_memory_context_i& context_;
    std::vector<std::function<Restore()>> savers_;
    Shared shared_;
    const std::vector<llama_ubatch>* micro_batches_ = nullptr;
    bool known_ = true, overwrites_ = false;
};

}  // namespace moe
