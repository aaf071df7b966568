#include "bind/llama/growing_cells.h"

#include "bind/llama/memory_parts.h"

namespace moe {
namespace {

// Attention pads the cells that it looks at, and pooled keys are padded with cells after those.
constexpr uint32_t kCellsAhead = 1024;
constexpr uint32_t kMostIdleCells = 8192;

// Those whose first cells are the first rows of each tensor.
std::vector<llama_kv_cache*> growing_caches(llama_memory_i* memory) {
    const MemoryParts parts(memory, false);
    std::vector<llama_kv_cache*> caches;
    for (llama_kv_cache* cache : parts.appended) {
        if (parts.divisible() && cache->n_stream == 1 && !cache->v_trans && cache->n_swa == 0) caches.push_back(cache);
    }
    return caches;
}

ggml_backend_dev_t device_of(ggml_backend_buffer_t buffer) {
    ggml_backend_buffer_type_t type = ggml_backend_buffer_get_type(buffer);
    return ggml_backend_buft_is_host(type) ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)
                                           : ggml_backend_buft_get_device(type);
}

uint32_t with_those_ahead(uint32_t cells, const llama_kv_cache& cache) {
    return std::min(uint32_t(round_up(cells + kCellsAhead, kCellsAhead)), cache.get_size());
}

}  // namespace

std::map<ggml_backend_buffer_type_t, uint64_t> growing_bytes(llama_memory_i* memory) {
    std::map<ggml_backend_buffer_type_t, uint64_t> bytes;
    for (const llama_kv_cache* cache : growing_caches(memory)) {
        for (const auto& [type, size] : cache->ctxs_bufs.memory_breakdown()) bytes[type] += size;
    }
    return bytes;
}

// Upstream has allocated all of it, so it is known to fit.
GrowingCells::Buffer::Buffer(llama_kv_cache& cache, size_t number, const StreamedWeights::IdlePool& pool,
                             IdleMemory& idle)
    : cache_(cache), pool_(pool) {
    auto& [context, buffer] = cache.ctxs_bufs.bufs[number];
    const auto* const old_base = static_cast<const uint8_t*>(ggml_backend_buffer_get_base(buffer.get()));
    memory_.emplace(pool.stock, ggml_backend_buffer_get_size(buffer.get()));
    buffer = memory_->make_buffer();
    for (ggml_tensor* t = ggml_get_first_tensor(context.get()); t; t = ggml_get_next_tensor(context.get(), t)) {
        const uint64_t offset = static_cast<const uint8_t*>(t->data) - old_base;
        if (!t->view_src) tensors_.push_back({offset, t->nb[1]});
        t->buffer = buffer.get();
        t->data = memory_->base() + offset;
    }
    pool.stock->add(memory_->most_bytes());
    account_.emplace(idle, pool.number);
    back(with_those_ahead(0, cache));
}

GrowingCells::Buffer::~Buffer() {
    const uint64_t bytes = memory_->most_bytes();
    account_.reset();
    memory_.reset();
    pool_.stock->drop(bytes);
}

// Whoever shrinks goes first.
void GrowingCells::Buffer::back(uint32_t cells) {
    std::vector<SparseBuffer::Span> spans;
    for (const auto& [offset, row_bytes] : tensors_) spans.push_back({offset, cells * row_bytes});
    const uint64_t idle = minus(memory_->most_bytes(), memory_->bytes_for(spans) + pool_.slack_bytes);
    if (cells_ && cells > cells_) account_->leave_idle(idle);
    memory_->back(spans);
    cells_ = cells;
    account_->leave_idle(idle);
}

GrowingCells::GrowingCells(llama_memory_i* memory, StreamedWeights& weights) {
    for (llama_kv_cache* cache : growing_caches(memory)) {
        for (size_t i = 0; i < cache->ctxs_bufs.bufs.size(); ++i) {
            const auto* const pool = weights.idle_pool(device_of(cache->ctxs_bufs.bufs[i].second.get()));
            if (!pool) continue;
            buffers_.emplace_back(*cache, i, *pool, weights.streamer()->idle_memory());
            cache->moe_taking = [this, cache](const llama_kv_cache::slot_info& cells) { take(*cache, cells); };
        }
    }
}

// Upstream tries a whole batch's cells out before it computes, and could not take those back after an exception.
void GrowingCells::take(const llama_kv_cache& cache, const llama_kv_cache::slot_info& cells) try {
    const std::vector<uint32_t>& places = cells.idxs.at(0);
    const uint32_t end = with_those_ahead(places.empty() ? 0 : *std::max_element(places.begin(), places.end()), cache);
    for (Buffer& buffer : buffers_) {
        if (&buffer.cache() == &cache && buffer.cells() < end && failure_.empty()) buffer.back(end);
    }
} catch (const Error& error) {
    const std::string cause = std::string("the context cannot have its memory back from the slots: ") + error.what();
    if (!is_in_batch_ || cache.get_has_shift()) throw Error(cause);
    failure_ = cause;
}

void GrowingCells::trim() {
    for (Buffer& buffer : buffers_) {
        const uint32_t used = buffer.cache().v_cells[0].used_max_p1();
        if (buffer.cells() > used + kMostIdleCells) buffer.back(with_those_ahead(used, buffer.cache()));
    }
}

}  // namespace moe
