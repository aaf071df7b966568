#include <fcntl.h>
#include <linux/fiemap.h>
#include <linux/fs.h>
#include <linux/magic.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <map>

#include "platform/linux/system.h"

namespace moe {
namespace {

constexpr uint64_t kCompressedExtent = 128 * KiB;  // btrfs caches a whole one for any byte of it

using Ranges = std::map<uint64_t, uint64_t>;  // each one's start, by its end

uint32_t filesystem_of(int descriptor) {
    struct statfs filesystem;
    return fstatfs(descriptor, &filesystem) == 0 ? uint32_t(filesystem.f_type) : 0;
}

// btrfs accepts O_DIRECT for compressed extents, and then reads them through the page cache.
Ranges compressed_ranges(int descriptor) {
    constexpr uint32_t kAtOnce = 1024;
    Ranges ranges;
    if (filesystem_of(descriptor) != BTRFS_SUPER_MAGIC) return ranges;

    std::vector<uint64_t> memory((sizeof(fiemap) + kAtOnce * sizeof(fiemap_extent)) / sizeof(uint64_t));
    auto* map = reinterpret_cast<fiemap*>(memory.data());
    for (uint64_t next = 0;;) {
        map->fm_start = next;
        map->fm_length = FIEMAP_MAX_OFFSET;
        map->fm_flags = FIEMAP_FLAG_SYNC;  // a fresh download is compressed only as it is written back
        map->fm_extent_count = kAtOnce;
        if (ioctl(descriptor, FS_IOC_FIEMAP, map) != 0 || map->fm_mapped_extents == 0) return ranges;
        for (uint32_t i = 0; i < map->fm_mapped_extents; ++i) {
            const fiemap_extent& extent = map->fm_extents[i];
            next = extent.fe_logical + extent.fe_length;
            if (!(extent.fe_flags & FIEMAP_EXTENT_ENCODED)) continue;
            const auto before = ranges.extract(extent.fe_logical);
            ranges[next] = before ? before.mapped() : extent.fe_logical;
        }
    }
}

class SystemFile final : public LinuxFile {
public:
    SystemFile(const std::string& path, const std::string& name, bool sealed) : sealed_(sealed) {
        struct stat status;
        if (stat(name.c_str(), &status) == 0 && !S_ISREG(status.st_mode)) throw Error(path + " is not a regular file");
        buffered_ = open(name.c_str(), O_RDONLY | O_CLOEXEC);
        if (buffered_ < 0 && errno == ENOENT) throw Missing("cannot open " + path + ": " + describe_errno(errno));
        if (buffered_ < 0 || fstat(buffered_, &status) != 0)
            throw Error("cannot open " + path + ": " + describe_errno(errno));
        facts_ = {path, uint64_t(status.st_size), modification_ns(status), status.st_dev, status.st_ino};
        stop_read_ahead(buffered_);

        unbuffered_ = open(descriptor_path(buffered_).c_str(), O_RDONLY | O_CLOEXEC | O_DIRECT);
        direct_ = unbuffered_ >= 0;
#ifdef STATX_DIOALIGN
        struct statx details;
        if (statx(buffered_, "", AT_EMPTY_PATH, STATX_DIOALIGN, &details) == 0 && (details.stx_mask & STATX_DIOALIGN)) {
            if (details.stx_dio_offset_align == 0) direct_ = false;  // the filesystem would buffer silently
            facts_.alignment = std::max({facts_.alignment, details.stx_dio_offset_align, details.stx_dio_mem_align});
        }
#endif
        facts_.in_memory = filesystem_of(buffered_) == TMPFS_MAGIC;
        compressed_ = compressed_ranges(buffered_);
    }

    ~SystemFile() override {
        if (unbuffered_ >= 0) close(unbuffered_);
        close(buffered_);
    }

    bool unchanged() const override {
        struct stat status;
        return fstat(buffered_, &status) == 0 && uint64_t(status.st_size) == facts_.size &&
               (sealed_ || modification_ns(status) == facts_.modified_ns);
    }

    bool direct(uint64_t offset, uint64_t bytes) const override {
        const auto next = compressed_.upper_bound(offset);
        return direct_ && (next == compressed_.end() || next->second >= offset + bytes);
    }

    void give_up_direct() const override { direct_ = false; }

    void drop_from_page_cache(uint64_t offset, uint64_t bytes) const override {
        const uint64_t margin = compressed_.empty() ? 0 : kCompressedExtent;
        // The kernel keeps pages that are only partly named.
        const uint64_t first = round_down(minus(offset, margin), alignment());
        posix_fadvise(buffered_, first, round_up(offset + bytes + margin, alignment()) - first, POSIX_FADV_DONTNEED);
    }

    std::string read(uint64_t offset, uint64_t bytes) const override {
        std::string content(bytes, 0);
        for (size_t done = 0; done < content.size();) {
            const ssize_t got = pread(buffered_, &content[done], content.size() - done, offset + done);
            if (got < 0 && errno != EINTR) throw Error("cannot read " + path() + ": " + describe_errno(errno));
            if (got == 0) content.resize(done);
            done += std::max<ssize_t>(got, 0);
        }
        return content;
    }

    std::vector<Hole> holes() const override {
        std::vector<Hole> found;
        for (off_t at = 0; (at = lseek(buffered_, at, SEEK_HOLE)) >= 0 && uint64_t(at) < size();) {
            const off_t data = lseek(buffered_, at, SEEK_DATA);
            if (data <= at && !(data < 0 && errno == ENXIO)) break;
            found.push_back({uint64_t(at), data < 0 ? size() : std::min<uint64_t>(data, size())});
            at = found.back().end;
        }
        return found;
    }

    std::string lasting_name() const override { return descriptor_path(buffered_); }
    int descriptor(bool direct) const override { return direct ? unbuffered_ : buffered_; }

private:
    const bool sealed_;
    int buffered_ = -1, unbuffered_ = -1;
    mutable std::atomic<bool> direct_{false};
    Ranges compressed_;
};

}  // namespace

std::string descriptor_path(int descriptor) {
    return format("/proc/self/fd/%d", descriptor);
}

uint64_t modification_ns(const struct stat& status) {
    return uint64_t(status.st_mtim.tv_sec) * kSecond + status.st_mtim.tv_nsec;
}

SharedFile open_system_file(const std::string& path, bool sealed) {
    return std::make_shared<SystemFile>(path, path, sealed);
}

int64_t read_now(const Request& request) {
    const ssize_t got = pread(descriptor_of(request), request.into, request.bytes, request.offset);
    return got < 0 ? -errno : got;
}

void stop_read_ahead(int descriptor) {
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_RANDOM);
}

SharedFile share_file(int descriptor, const std::string&) {
    std::error_code ignored;
    const std::string name = descriptor_path(descriptor);
    return std::make_shared<SystemFile>(std::filesystem::read_symlink(name, ignored), name, false);
}

std::string stamp_file(const std::string& path) {
    namespace fs = std::filesystem;
    std::error_code ignored;
    return format("%s %ju %jd", fs::canonical(path, ignored).c_str(), uintmax_t(fs::file_size(path, ignored)),
                  intmax_t(fs::last_write_time(path, ignored).time_since_epoch().count()));
}

}  // namespace moe
