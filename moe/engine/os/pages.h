// Anonymous memory, on huge pages where the system has them. It takes no RAM until it is written, and reads as zeros.
// Each folder of platform/ defines these.
#pragma once

#include "engine/base/numbers.h"

namespace moe {

class Pages {
public:
    explicit Pages(uint64_t bytes);
    ~Pages();
    Pages(const Pages&) = delete;

    uint8_t* data() const { return data_; }
    uint64_t size() const { return size_; }
    // Keeps the pages out of swap, at the latest once they are populated. False if the system will not.
    bool lock() const;
    // Faults a range in without changing it.
    void populate(uint64_t offset, uint64_t bytes) const;
    // Joins small pages into huge ones, where the kernel can.
    void collapse(uint64_t offset, uint64_t bytes) const;
    // Until it is undone, even ranges within a huge page stay released.
    void allow_holes(bool allow) const;
    // Nothing may touch the range until it is restored.
    void release(uint64_t offset, uint64_t bytes) const;
    // Throws an Error if the memory cannot be had.
    void restore(uint64_t offset, uint64_t bytes) const;

private:
    uint64_t size_;
    void* mapping_;
    uint8_t* data_;
    mutable bool may_lock_ = false;  // lock() has succeeded
};

void prefer_huge_pages(void* data, uint64_t bytes);

}  // namespace moe
