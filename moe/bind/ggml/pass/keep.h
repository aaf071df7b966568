// The RAM in which a pass's graphs keep things between stages, and the way between it and a backend's tensors.
// Beside a GPU it is pinned, so the host copies nothing, and a piece stays from one pass to the next.
#pragma once

#include <map>
#include <vector>

#include "engine/base/stats.h"
#include "ggml-cpp.h"

namespace moe {

class Keep {
public:
    // Frees all that was taken. A pass takes about `most_bytes` at most.
    void begin(ggml_backend_sched_t scheduler, uint64_t most_bytes, Stats& stats);
    void end();
    // Throws if there is no memory.
    uint8_t* take(size_t bytes);

    // These may go on until the scheduler is synchronized.
    void set(ggml_tensor* tensor, const uint8_t* bytes) const;
    void get(const ggml_tensor* tensor, uint8_t* bytes) const;
    // Of a matrix, without the gaps between them.
    void get_rows(const ggml_tensor* tensor, uint8_t* bytes) const;
    // Null for a tensor in RAM.
    ggml_backend_t backend_of(const ggml_tensor* tensor) const;
    // At least that many bytes on the backend's device, or null. It replaces the last.
    ggml_backend_buffer_t scratch(ggml_backend_t backend, size_t bytes);

private:
    struct Piece {
        ggml_backend_buffer_ptr buffer;
        size_t taken;
    };

    bool is_pinned() const { return type_ != ggml_backend_cpu_buffer_type(); }

    void count(const ggml_tensor* tensor, uint64_t bytes) const;

    ggml_backend_sched_t scheduler_ = nullptr;
    Stats* stats_ = nullptr;
    ggml_backend_buffer_type_t type_ = nullptr;
    uint64_t piece_bytes_ = 0;
    std::vector<Piece> pieces_;
    std::map<ggml_backend_t, ggml_backend_buffer_ptr> scratch_;
};

}  // namespace moe
