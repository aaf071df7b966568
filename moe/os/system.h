// The real machine behind the environment.
#pragma once

#include "os/environment.h"

namespace moe {

// Never destroyed.
Environment& system_environment();

// The very file behind a descriptor, whatever has its name by now.
SharedFile reopen(int descriptor);
std::string descriptor_path(int descriptor);

// The pieces that it is made of.

SharedFile open_system_file(const std::string& path);
// Throws an Error where the kernel or a container forbids io_uring.
std::unique_ptr<ReadQueue> open_uring_queue(const ReadQueue::Options& options, ReadQueue::Completion completion);
std::unique_ptr<ReadQueue> open_thread_queue(int depth, ReadQueue::Completion completion);
// Names the calling thread, which mostly sleeps, and lets it get a core at once from ggml's spinning workers.
void become_background_thread(const char* name);

}  // namespace moe
