#include "core/shard.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace moe {
namespace {

uint64_t modification_ns(const struct stat& status) {
    return uint64_t(status.st_mtim.tv_sec) * 1000000000 + status.st_mtim.tv_nsec;
}

}  // namespace

std::string descriptor_path(int descriptor) {
    return format("/proc/self/fd/%d", descriptor);
}

Shard::Shard(const std::string& path) : path_(path) {
    open(path);
}

Shard::Shard(int descriptor) {
    std::error_code ignored;
    path_ = std::filesystem::read_symlink(descriptor_path(descriptor), ignored);
    open(descriptor_path(descriptor));
}

void Shard::open(const std::string& name) {
    struct stat status;
    if (stat(name.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) throw Error(path_ + " is not a regular file");
    buffered_fd_ = ::open(name.c_str(), O_RDONLY | O_CLOEXEC);
    if (buffered_fd_ < 0 || fstat(buffered_fd_, &status) != 0) {
        throw Error("cannot open " + path_ + ": " + describe_errno(errno));
    }
    size_ = status.st_size;
    modified_ns_ = modification_ns(status);
    posix_fadvise(buffered_fd_, 0, 0, POSIX_FADV_RANDOM);  // no read-ahead into the page cache

    direct_fd_ = ::open(descriptor_path(buffered_fd_).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
    direct_ = direct_fd_ >= 0;
#ifdef STATX_DIOALIGN
    struct statx details;
    if (statx(buffered_fd_, "", AT_EMPTY_PATH, STATX_DIOALIGN, &details) == 0 && (details.stx_mask & STATX_DIOALIGN)) {
        if (details.stx_dio_offset_align == 0) direct_ = false;  // the filesystem would buffer silently
        alignment_ = std::max({alignment_, details.stx_dio_offset_align, details.stx_dio_mem_align});
    }
#endif
}

Shard::~Shard() {
    if (direct_fd_ >= 0) close(direct_fd_);
    close(buffered_fd_);
}

bool Shard::unchanged() const {
    struct stat status;
    return fstat(buffered_fd_, &status) == 0 && uint64_t(status.st_size) == size_ &&
           modification_ns(status) == modified_ns_;
}

std::string Shard::describe_change() const {
    return path_ + " has changed since it was loaded (size or modification time): restore it or load it again";
}

void Shard::read(uint64_t offset, void* into, size_t bytes) const {
    for (size_t done = 0; done < bytes;) {
        const ssize_t got = pread(buffered_fd_, static_cast<char*>(into) + done, bytes - done, offset + done);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) throw Error("cannot read " + path_ + ": " + (got ? describe_errno(errno) : "it ends early"));
        done += got;
    }
    drop_from_page_cache(offset, bytes);
}

void Shard::drop_from_page_cache(uint64_t offset, uint64_t bytes) const {
    const uint64_t first = offset / alignment_ * alignment_;  // the kernel keeps pages that are only partly named
    posix_fadvise(buffered_fd_, first, round_up(offset + bytes, alignment_) - first, POSIX_FADV_DONTNEED);
}

}  // namespace moe
