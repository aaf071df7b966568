// A KV cache has memory only as far as its cells are used, and the rest of it holds experts meanwhile.
#pragma once

#include <list>

#include "bind/ggml/streamed_weights.h"
#include "llama-kv-cache.h"

namespace moe {

// Of each type of buffer: the bytes that could wait until they are used.
std::map<ggml_backend_buffer_type_t, uint64_t> growing_bytes(llama_memory_i* memory);

class GrowingCells {
public:
    // Moves the caches, which must be empty, to where `weights` can use their memory. Throws an Error.
    GrowingCells(llama_memory_i* memory, StreamedWeights& weights);

    // Around a batch, which must not be computed while there is a failure. Elsewhere, a failure throws an Error.
    void begin_batch() { is_in_batch_ = true; }
    const std::string& failure() const { return failure_; }
    void end_batch() { is_in_batch_ = false, failure_.clear(); }
    // Lets go of what lies far past the last cell that is used.
    void trim();

private:
    class Buffer {
    public:
        Buffer(llama_kv_cache& cache, size_t number, const StreamedWeights::IdlePool& pool, IdleMemory& idle);
        ~Buffer();

        const llama_kv_cache& cache() const { return cache_; }
        uint32_t cells() const { return cells_; }
        void back(uint32_t cells);

    private:
        struct Rows {
            uint64_t offset, row_bytes;
        };

        const llama_kv_cache& cache_;
        const StreamedWeights::IdlePool& pool_;
        std::vector<Rows> tensors_;
        uint32_t cells_ = 0;
        std::optional<SparseBuffer> memory_;
        std::optional<IdleMemory::Account> account_;
    };

    void take(const llama_kv_cache& cache, const llama_kv_cache::slot_info& cells);

    std::list<Buffer> buffers_;
    bool is_in_batch_ = false;
    std::string failure_;
};

}  // namespace moe
