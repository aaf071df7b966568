// One file of a model, held open so that a rename or a new download cannot change what is read.
#pragma once

#include <atomic>

#include "core/base.h"

namespace moe {

class Shard {
public:
    explicit Shard(const std::string& path);
    // Opens the very file behind a descriptor, whatever has its name by now.
    explicit Shard(int descriptor);
    ~Shard();
    Shard(const Shard&) = delete;

    const std::string& path() const { return path_; }
    uint64_t size() const { return size_; }
    uint64_t modified_ns() const { return modified_ns_; }
    // Direct reads start, end and land on multiples of this.
    uint32_t alignment() const { return alignment_; }

    bool direct() const { return direct_; }
    int direct_fd() const { return direct_fd_; }
    int buffered_fd() const { return buffered_fd_; }
    // For filesystems that accept O_DIRECT at open and refuse it at a read.
    void give_up_direct() const { direct_ = false; }

    bool unchanged() const;
    std::string describe_change() const;
    // A blocking read that leaves nothing in the page cache.
    void read(uint64_t offset, void* into, size_t bytes) const;
    void drop_from_page_cache(uint64_t offset, uint64_t bytes) const;

private:
    void open(const std::string& name);

    std::string path_;
    int direct_fd_ = -1;
    int buffered_fd_ = -1;
    mutable std::atomic<bool> direct_{false};
    uint64_t size_ = 0;
    uint64_t modified_ns_ = 0;
    uint32_t alignment_ = 4096;
};

std::string descriptor_path(int descriptor);

}  // namespace moe
