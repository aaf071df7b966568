// The one seam between pymoe and the drive. Tests put a fake behind it.
#pragma once

#include <memory>

#include "core/settings.h"

namespace moe {

// Owned by the caller, who leaves it alone from submit() until its completion.
struct Request {
    int fd = -1;
    uint64_t offset = 0;
    uint32_t bytes = 0;
    uint8_t* into = nullptr;
};

// Gets the bytes read, which may be fewer than asked, or -errno. Runs on a thread of the drive's
// and may submit more.
using Completion = std::function<void(Request&, int64_t result)>;

class Drive {
public:
    // Nothing may be in flight.
    virtual ~Drive() = default;
    // Never blocks on the drive and never calls the completion itself. Callers take turns.
    virtual void submit(Request* const* requests, size_t count) = 0;
    virtual const char* name() const = 0;
};

using DriveFactory = std::function<std::unique_ptr<Drive>(int depth, Completion)>;

// Throws an Error where the kernel or a container forbids io_uring.
std::unique_ptr<Drive> open_uring_drive(int depth, Completion completion);
std::unique_ptr<Drive> open_thread_drive(int depth, Completion completion);
// The engine asked for, or the thread pool and one log line if io_uring cannot be had.
DriveFactory real_drive(Engine engine, Log log);

// Lets the calling thread, which mostly sleeps, get a core at once from ggml's spinning workers.
void prefer_quick_wakeups();

}  // namespace moe
