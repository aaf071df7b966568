// The pieces that Windows' environment is made of.
#pragma once

#include "platform/system.h"
#include "platform/windows/win32.h"

namespace moe {

HostMemory read_host_memory();
struct DriveSpace {
    uint64_t total, free;
};
// By how much the page files may grow from their present size, given the lines of their setting.
uint64_t page_file_growth(const std::vector<std::string>& lines, uint64_t ram, uint64_t present,
                          const std::function<DriveSpace(char letter)>& space);
int usable_cores();

// Every file that the read queues are given is one of these.
class WindowsFile : public File {
public:
    // A new handle for unbuffered, overlapped reads, since each can report to only one queue. Null if Windows would
    // have the caller wait for them all the same.
    virtual Handle open_overlapped() const = 0;
    virtual int64_t read_now(const Request& request) const = 0;
};

// Windows refuses a direct read that is not, but Wine does not.
bool is_aligned(const Request& request);
OVERLAPPED at_offset(uint64_t offset);
// What a ReadQueue::Completion gets.
int64_t result_of_read(DWORD error, DWORD bytes);

std::optional<FileStatus> status_of(HANDLE file);
SharedFile open_system_file(const std::string& path, bool sealed);

std::unique_ptr<Output> create_file(const std::string& path, uint64_t kept);
std::unique_ptr<Output> create_private_file(const std::string& path);
std::unique_ptr<Scratch> create_scratch(const std::string& path);
// With those above it. It fails silently, since making a file there will say why.
void make_folders(const std::string& folder);
std::string folder_of(const std::string& path);

std::unique_ptr<ReadQueue> open_overlapped_queue(const ReadQueue::Options& options, ReadQueue::Completion completion);

}  // namespace moe
