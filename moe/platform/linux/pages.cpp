#include "engine/os/pages.h"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "engine/base/text.h"

namespace moe {
namespace {

constexpr uint64_t kHugePage = 2 * MiB;
constexpr int kPopulateWrite = 23, kCollapse = 25;  // MADV_ values that older C libraries do not name

// The sanitizers' munlock() does nothing.
void unlock(void* data, uint64_t bytes) {
    syscall(SYS_munlock, data, bytes);
}

}  // namespace

void prefer_huge_pages(void* data, uint64_t bytes) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(data), first = round_up(start, kHugePage);
    madvise(reinterpret_cast<void*>(first), minus(start + bytes, first) / kHugePage * kHugePage, MADV_HUGEPAGE);
}

Pages::Pages(uint64_t bytes) : size_(bytes) {
    mapping_ = mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping_ == MAP_FAILED) {
        throw Error("cannot allocate " + format_size(bytes) + " (" + describe_errno(errno) +
                    "): lower ONEBIT_MOE_SLOTS");
    }
    data_ = reinterpret_cast<uint8_t*>(round_up(reinterpret_cast<uintptr_t>(mapping_), kHugePage));
    prefer_huge_pages(data_, size_);
    // A child process must not share pages that a read may land in, and a core dump has no use for them.
    madvise(mapping_, size_ + kHugePage, MADV_DONTFORK);
    madvise(mapping_, size_ + kHugePage, MADV_DONTDUMP);
}

Pages::~Pages() {
    munmap(mapping_, size_ + kHugePage);
}

bool Pages::lock() const {
    return may_lock_ = mlock2(data_, size_, MLOCK_ONFAULT) == 0;
}

// The kernel would fill a hole in a huge page again.
void Pages::allow_holes(bool allow) const {
    if (allow && std::exchange(may_lock_, false)) unlock(data_, size_);
    allow ? void(madvise(data_, size_, MADV_NOHUGEPAGE)) : prefer_huge_pages(data_, size_);
}

void Pages::release(uint64_t offset, uint64_t bytes) const {
    const uint64_t page = getpagesize(), first = round_up(offset, page);
    const uint64_t whole = minus(round_down(offset + bytes, page), first);
    if (may_lock_) unlock(data_ + first, whole);
    madvise(data_ + first, whole, MADV_DONTNEED);
}

// The pages return as they are written.
void Pages::restore(uint64_t offset, uint64_t bytes) const {
    if (may_lock_) mlock2(data_ + offset, bytes, MLOCK_ONFAULT);
}

void Pages::populate(uint64_t offset, uint64_t bytes) const {
    madvise(data_ + offset, std::min(bytes, minus(size_, offset)), kPopulateWrite);
}

void Pages::collapse(uint64_t offset, uint64_t bytes) const {
    madvise(data_ + offset, std::min(bytes, minus(size_, offset)), kCollapse);
}

}  // namespace moe
