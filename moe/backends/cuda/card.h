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
struct Post {
    Parcel parcels[3];
    std::atomic<uint32_t>* arrived;  // pinned. It turns 1 after them
};

class Card {
public:
    virtual ~Card() = default;

    // Zeroed, or null if there is no room.
    virtual Memory allocate(size_t bytes) = 0;
    virtual Memory pin(size_t bytes) = 0;

    // These are queued, and so may be captured. Sizes are multiples of four.
    virtual void post(const Post& post) = 0;
    virtual void copy(void* to, const void* from, size_t bytes) = 0;
    // Only the rows whose slot is not negative.
    virtual void copy_rows(void* to, const void* from, const int32_t* slots, size_t rows, size_t row_bytes) = 0;
    virtual void clear(void* memory, size_t bytes) = 0;

    // These may not be called during a capture.
    virtual void wait_for(const std::atomic<uint32_t>& arrived) = 0;
    virtual void synchronize() = 0;
};

}  // namespace moe::cuda
