// Buffers of which only some parts have memory. It moves between them in pieces, and is never let go of in between, so
// no other program can take it.
#pragma once

#include <mutex>
#include <optional>

#include "bind/ggml/devices.h"
#include "ggml-cpp.h"

namespace moe {

// A device's pieces that no buffer has now. Any thread may use it.
class PieceStock {
public:
    explicit PieceStock(ggml_backend_dev_t on) : device(on), calls(*sparse_calls(on)), each(calls.piece_bytes(on)) {}
    ~PieceStock() { drop(UINT64_MAX); }

    // Throws an Error if the device has no room.
    void add(uint64_t bytes);
    void drop(uint64_t bytes);

    ggml_backend_dev_t const device;
    const ggml_sparse_calls& calls;
    const uint64_t each;  // bytes

private:
    friend class SparseBuffer;
    uint64_t make_piece(uint64_t bytes) const;

    std::mutex mutex_;
    std::vector<uint64_t> pieces_;
};

class SparseBuffer {
public:
    struct Span {
        uint64_t offset, bytes;
    };

    // The first `fixed_bytes` have memory of their own for good. Throws an Error.
    SparseBuffer(std::shared_ptr<PieceStock> stock, uint64_t bytes, uint64_t fixed_bytes = 0);
    ~SparseBuffer();

    // Of the device's usual kind. It must be freed before this is.
    ggml_backend_buffer_ptr make_buffer();
    uint8_t* base() const { return base_; }
    // Of those that come from the stock: for every part, and for these parts.
    uint64_t most_bytes() const { return (pieces_.size() - fixed_pieces_) * stock_->each; }
    uint64_t bytes_for(const std::vector<Span>& spans) const;
    // From now on only these parts have memory. What is new reads as zeros. Throws an Error if the stock runs out, and
    // then none has lost its memory.
    void back(const std::vector<Span>& spans);

private:
    static SparseBuffer& of(ggml_backend_buffer_t buffer);
    std::vector<bool> pieces_of(const std::vector<Span>& spans) const;
    // Calls `action(first, end)` for each run of the pieces that are `chosen`.
    template <class Chosen, class Action>
    void each_run(Chosen chosen, Action action) const;
    void clear(ggml_backend_buffer_t buffer, uint8_t value) const;

    const std::shared_ptr<PieceStock> stock_;
    const uint64_t bytes_;
    const size_t fixed_pieces_;
    std::optional<uint64_t> fixed_;
    std::vector<std::optional<uint64_t>> pieces_;
    ggml_sparse_range* range_ = nullptr;
    uint8_t* base_ = nullptr;
    ggml_backend_buffer_t buffer_ = nullptr;
};

// So many bytes of a buffer, as a tensor that can be copied or cleared.
ggml_tensor bytes_at(ggml_backend_buffer_t buffer, void* start, uint64_t bytes);

}  // namespace moe
