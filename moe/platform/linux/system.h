// The pieces that Linux's environment is made of.
#pragma once

#include <sys/stat.h>

#include "platform/system.h"

namespace moe {

// Tests give another root.
HostMemory read_host_memory(const std::string& root = "");
// Those of the process's affinity, or fewer if a cgroup's quota says so.
int usable_cores(const std::string& root = "");

// Every file that the read queues are given is one of these.
class LinuxFile : public File {
public:
    virtual int descriptor(bool direct) const = 0;
};
inline int descriptor_of(const Request& request) {
    return static_cast<const LinuxFile*>(request.file)->descriptor(request.direct);
}

SharedFile open_system_file(const std::string& path, bool sealed);
std::string descriptor_path(int descriptor);
uint64_t modification_ns(const struct stat& status);

// Throws an Error where the kernel or a container forbids io_uring.
std::unique_ptr<ReadQueue> open_uring_queue(const ReadQueue::Options& options, ReadQueue::Completion completion);

}  // namespace moe
