// What the hand-over asks of the CUDA runtime, on the stream that a graph runs on. The tests have a fake one.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace moe::cuda {

using Memory = std::shared_ptr<char>;

// Rows on the card, to be packed into pinned memory. All in words of four bytes.
struct Parcel {
    const uint32_t* from = nullptr;
    uint32_t* to = nullptr;
    uint32_t width = 0, rows = 0, stride = 0;
};
// A matmul's input or result, on the card. Its rows are numbered token by token.
struct Rows {
    float* data;
    uint32_t width, per_token, tokens, stride, token_stride;

    constexpr uint32_t count() const { return per_token * tokens; }
};
// Such rows in pinned memory, as the card's matmuls quantize them. twin.h has the layout of each.
struct Quantized {
    int8_t* quants;
    uint16_t* halves;
};
struct Post {
    Parcel parcels[3];
    std::atomic<uint32_t>* arrived;  // pinned. It turns 1 after them
    Rows input = {};
    Quantized quantized = {};  // takes all of that, unless it is null
};

// What a fused kernel does with its sums.
struct Epilogue {
    const float *bias = nullptr, *gate_bias = nullptr;  // on the card: a row for each expert
    float no_bias = -0.f;                               // is added in place of one. This zero changes nothing
    int gate = 0;                                       // a ggml_glu_op
    float limit = 0;
};
// Some rows on their way between the CPU and the card.
struct Exchange {
    static constexpr int kMostRows = 256;

    Rows rows;
    const float *sums, *gate_sums;  // pinned. Unless they are null, the rows are made from them
    Epilogue epilogue;
    Quantized quantized;  // then takes the rows, unless it is null
    std::atomic<uint32_t>* arrived;
    uint32_t* ended;  // a word on the card, which is 0 between two of these
    uint32_t count;
    struct {
        uint16_t row, expert;
    } listed[kMostRows];
};

class Card {
public:
    virtual ~Card() = default;

    // Zeroed, or null if there is no room.
    virtual Memory allocate(size_t bytes) = 0;
    virtual Memory pin(size_t bytes) = 0;

    // These are queued, and so may be captured. Sizes are multiples of four.
    virtual void post(const Post& post) = 0;
    virtual void upload(void* to, const void* pinned, size_t bytes) = 0;
    virtual void copy(void* to, const void* from, size_t bytes) = 0;
    // Only the rows whose slot is not negative.
    virtual void copy_rows(void* to, const void* from, const int32_t* slots, size_t rows, size_t row_bytes) = 0;
    virtual void clear(void* memory, size_t bytes) = 0;

    // These may not be called during a capture.
    virtual void exchange(const Exchange& exchange) = 0;
    virtual void wait_for(const std::atomic<uint32_t>& arrived) = 0;
    virtual void synchronize() = 0;
};

}  // namespace moe::cuda
