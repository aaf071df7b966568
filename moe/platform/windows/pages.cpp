// Large pages need a privilege that users lack, and could not be lent.
#include "engine/os/pages.h"

#include <algorithm>
#include <mutex>

#include "engine/base/text.h"
#include "platform/windows/win32.h"

namespace moe {
namespace {

constexpr uint64_t kPage = 4 * KiB;
constexpr uint64_t kMargin = 64 * KiB;         // a kernel may read a little past the end, as it can on Linux
constexpr uint64_t kLockedAtOnce = 256 * MiB;  // locking faults the pages in, so more is left to populate()
constexpr int kMostCommits = 20;
constexpr DWORD kBetweenCommitsMs = 100;

// It fails while a page file is still growing.
void commit(void* start, uint64_t bytes) {
    for (int tries = 1; !VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE); ++tries) {
        if (const DWORD error = GetLastError(); error != ERROR_COMMITMENT_LIMIT || tries == kMostCommits) {
            throw Error("cannot allocate " + format_size(bytes) + " (" + describe_error(error) +
                        "): lower ONEBIT_MOE_SLOTS, or enlarge the page file");
        }
        Sleep(kBetweenCommitsMs);
    }
}

// A process can lock as much as its smallest working set.
bool change_lockable(int64_t bytes) {
    static std::mutex& mutex = *new std::mutex;  // pages may be freed after the statics are
    const std::lock_guard lock(mutex);
    SIZE_T least, most;
    return GetProcessWorkingSetSize(GetCurrentProcess(), &least, &most) &&
           SetProcessWorkingSetSize(GetCurrentProcess(), least + bytes, std::max<SIZE_T>(most, least + bytes + MiB));
}

}  // namespace

void prefer_huge_pages(void*, uint64_t) {}

Pages::Pages(uint64_t bytes) : size_(bytes) {
    mapping_ = VirtualAlloc(nullptr, size_ + kMargin, MEM_RESERVE, PAGE_READWRITE);
    if (!mapping_) fail_to("allocate", format_size(bytes));
    data_ = static_cast<uint8_t*>(mapping_);
    try {
        commit(data_, size_ + kMargin);
    } catch (const Error&) {
        VirtualFree(mapping_, 0, MEM_RELEASE);
        throw;
    }
}

Pages::~Pages() {
    VirtualFree(mapping_, 0, MEM_RELEASE);
    if (may_lock_) change_lockable(-int64_t(size_ + kMargin));
}

bool Pages::lock() const {
    may_lock_ = may_lock_ || change_lockable(int64_t(size_ + kMargin));
    return may_lock_ && (size_ > kLockedAtOnce || VirtualLock(data_, size_));
}

void Pages::allow_holes(bool) const {}

void Pages::release(uint64_t offset, uint64_t bytes) const {
    const uint64_t first = round_up(offset, kPage), whole = minus(round_down(offset + bytes, kPage), first);
    if (whole == 0) return;
    VirtualUnlock(data_ + first, whole);
    VirtualFree(data_ + first, whole, MEM_DECOMMIT);
}

void Pages::restore(uint64_t offset, uint64_t bytes) const {
    commit(data_ + offset, bytes);
}

// Windows has no shared page of zeros, so a read is enough.
void Pages::populate(uint64_t offset, uint64_t bytes) const {
    const uint64_t end = std::min(offset + bytes, size_);
    if (offset >= end || (may_lock_ && VirtualLock(data_ + offset, end - offset))) return;
    for (uint64_t at = offset; at < end; at += kPage) (void)*static_cast<volatile uint8_t*>(data_ + at);
}

void Pages::collapse(uint64_t, uint64_t) const {}

}  // namespace moe
