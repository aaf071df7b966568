// Takes a batch's memory context back to an earlier micro-batch, so that each gets the same cells and the same view
// every time that it is built. Only the bookkeeping goes back: what the layers have written stays.
#pragma once

#include <functional>
#include <vector>

#include "llama-batch.h"

struct llama_memory_context_i;

namespace moe {

class MemoryMark {
public:
    explicit MemoryMark(llama_memory_context_i& context);

    // Null for a kind of memory that cannot go back.
    const std::vector<llama_ubatch>* micro_batches() const { return known_ ? micro_batches_ : nullptr; }
    // Whether later tokens destroy earlier ones' state, as in recurrent and sliding-window layers.
    bool overwrites() const { return overwrites_; }
    // Before a micro-batch is applied. Copies the bookkeeping, which rewind() then restores.
    void set();
    void rewind() const;

private:
    using Restore = std::function<void()>;

    void add(llama_memory_context_i* context);
    template <class... Values>
    void keep(Values&... values);

    std::vector<std::function<Restore()>> savers_;
    std::vector<Restore> restorers_;
    const std::vector<llama_ubatch>* micro_batches_ = nullptr;
    bool known_ = true, overwrites_ = false;
};

}  // namespace moe
