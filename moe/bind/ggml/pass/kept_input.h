// A graph's input, as it was set the first time. A GPU fills a mask in by itself from a row and a few bands, so what
// that costs the host does not grow with the context.
#pragma once

#include "bind/ggml/pass/keep.h"
#include "engine/stream/banded.h"

namespace moe {

class KeptInput {
public:
    // It must be in RAM, and contiguous.
    explicit KeptInput(const ggml_tensor* input);

    size_t bytes() const { return shape_.packed_bytes(); }
    bool is_banded() const { return shape_.is_banded; }
    void save(const ggml_tensor* input, Keep& keep);
    // Into the input or a copy of it. It may go on until the scheduler is synchronized.
    void restore(ggml_tensor* tensor, Keep& keep) const;

private:
    bool fill_in(ggml_backend_t backend, ggml_tensor* tensor, Keep& keep) const;

    Banded shape_;
    uint8_t* packed_ = nullptr;
};

}  // namespace moe
