// Windows flushes a file's cache before each unbuffered read, for as long as it has one. So no handle that goes through
// the cache outlives its read.
#include <io.h>

#include <atomic>
#include <utility>

#include "platform/windows/system.h"
// After windows.h.
#include <winioctl.h>

namespace moe {
namespace {

constexpr DWORD kDirect = FILE_FLAG_OVERLAPPED | FILE_FLAG_NO_BUFFERING;
constexpr uint64_t kLongestRead = GiB;
constexpr DWORD kShortagePauseMs = 10;

using Opener = std::function<HANDLE(DWORD sharing, DWORD flags)>;

// Past links, and in the filesystem's own spelling. Some RAM disks and shares cannot say.
std::string real_path(HANDLE file, const std::string& opened_as) {
    std::wstring path(GetFinalPathNameByHandleW(file, nullptr, 0, 0), 0);
    path.resize(GetFinalPathNameByHandleW(file, path.data(), DWORD(path.size()), 0));
    return plain_path(path.empty() ? unlimited_path(opened_as) : path);
}

int64_t read_at(HANDLE file, uint64_t offset, DWORD bytes, void* into) {
    const Handle done = own(CreateEventW(nullptr, true, false, nullptr));
    OVERLAPPED operation = at_offset(offset);
    operation.hEvent = done.get();
    DWORD got = 0;
    const bool began = done && (ReadFile(file, into, bytes, nullptr, &operation) || GetLastError() == ERROR_IO_PENDING);
    const DWORD error = began && GetOverlappedResult(file, &operation, &got, true) ? 0 : GetLastError();
    return result_of_read(error, got);
}

class SystemFile final : public WindowsFile {
public:
    SystemFile(const std::string& path, const Opener& open, bool sealed) : sealed_(sealed), guarded_(!sealed) {
        // Windows sets a file's time late, so only keeping writers out proves that the bytes are the same.
        handle_ = own(open(guarded_ ? FILE_SHARE_READ : kShareAll, kDirect));
        if (!handle_ && GetLastError() == ERROR_SHARING_VIOLATION && std::exchange(guarded_, false))
            handle_ = own(open(kShareAll, kDirect));
        direct_ = bool(handle_);
        if (!handle_ && GetLastError() == ERROR_INVALID_PARAMETER)
            handle_ = own(open(guarded_ ? FILE_SHARE_READ : kShareAll, FILE_FLAG_OVERLAPPED));
        const std::optional<FileStatus> status = handle_ ? status_of(handle_.get()) : std::nullopt;
        if (!status) fail_to("open", path);
        facts_ = {path, status->size, status->modified_ns, status->device, status->inode};
        facts_.has_writer = !sealed && !guarded_;

        FILE_STORAGE_INFO storage;
        if (GetFileInformationByHandleEx(handle_.get(), FileStorageInfo, &storage, sizeof storage))
            facts_.alignment = std::max<uint32_t>(facts_.alignment, storage.LogicalBytesPerSector);
        FILE_BASIC_INFO basics = {};
        GetFileInformationByHandleEx(handle_.get(), FileBasicInfo, &basics, sizeof basics);
        if (basics.FileAttributes & FILE_ATTRIBUTE_COMPRESSED) direct_ = false;  // NTFS would buffer silently
        encrypted_ = basics.FileAttributes & FILE_ATTRIBUTE_ENCRYPTED;
    }

    bool unchanged() const override {
        if (guarded_) return true;
        const std::optional<FileStatus> status = status_of(handle_.get());
        return status && status->size == facts_.size && (sealed_ || status->modified_ns == facts_.modified_ns);
    }

    bool direct(uint64_t, uint64_t) const override { return direct_; }
    void give_up_direct() const override { direct_ = false; }
    // Opening a file unbuffered empties its cache, unless someone else is using that.
    void drop_from_page_cache(uint64_t, uint64_t) const override { reopen(kDirect); }

    std::string read(uint64_t offset, uint64_t bytes) const override {
        const Handle buffered = reopen(FILE_FLAG_OVERLAPPED);
        if (!buffered) fail_to("read", path());
        std::string content(bytes, 0);
        for (size_t done = 0; done < content.size();) {
            const DWORD wanted = DWORD(std::min(content.size() - done, kLongestRead));
            const int64_t got = read_at(buffered.get(), offset + done, wanted, &content[done]);
            if (got < 0) throw Error("cannot read " + path() + ": " + describe_errno(int(-got)));
            if (got == 0) content.resize(done);
            done += got;
        }
        return content;
    }

    std::vector<Hole> holes() const override {
        const Handle file = reopen(FILE_FLAG_NO_BUFFERING);
        std::vector<Hole> found;
        FILE_ALLOCATED_RANGE_BUFFER asked, data;
        for (uint64_t at = 0; at < size(); at = data.FileOffset.QuadPart + data.Length.QuadPart) {
            asked.FileOffset.QuadPart = at, asked.Length.QuadPart = size() - at;
            DWORD got = 0;
            if (!DeviceIoControl(file.get(), FSCTL_QUERY_ALLOCATED_RANGES, &asked, sizeof asked, &data, sizeof data,
                                 &got, nullptr) &&
                GetLastError() != ERROR_MORE_DATA)
                break;
            const uint64_t end = got ? data.FileOffset.QuadPart : size();
            if (end > at) found.push_back({at, end});
            if (!got || !data.Length.QuadPart) break;
        }
        return found;
    }

    std::string lasting_name() const override { return real_path(handle_.get(), path()); }
    Handle open_overlapped() const override { return encrypted_ ? nullptr : reopen(kDirect); }

    int64_t read_now(const Request& request) const override {
        if (!is_aligned(request)) return -EINVAL;
        if (request.direct) return read_at(handle_.get(), request.offset, request.bytes, request.into);
        const Handle buffered = reopen(FILE_FLAG_OVERLAPPED);
        return buffered ? read_at(buffered.get(), request.offset, request.bytes, request.into)
                        : result_of_read(GetLastError(), 0);
    }

private:
    Handle reopen(DWORD flags) const { return own(ReOpenFile(handle_.get(), GENERIC_READ, kShareAll, flags)); }

    const bool sealed_;
    bool guarded_, encrypted_ = false;
    Handle handle_;
    mutable std::atomic<bool> direct_{false};
};

}  // namespace

bool is_aligned(const Request& request) {
    const uint64_t all = request.offset | request.bytes | reinterpret_cast<uintptr_t>(request.into);
    return !request.direct || all % request.file->alignment() == 0;
}

OVERLAPPED at_offset(uint64_t offset) {
    OVERLAPPED operation = {};
    operation.Offset = DWORD(offset);
    operation.OffsetHigh = DWORD(offset >> 32);
    return operation;
}

int64_t result_of_read(DWORD error, DWORD bytes) {
    if (errno_of(error) == EAGAIN) Sleep(kShortagePauseMs);  // the reader tries again at once
    return error == 0 || error == ERROR_HANDLE_EOF ? int64_t(bytes) : -errno_of(error);
}

int64_t read_now(const Request& request) {
    return static_cast<const WindowsFile*>(request.file)->read_now(request);
}

std::optional<FileStatus> status_of(HANDLE file) {
    if (GetFileType(file) != FILE_TYPE_DISK) return FileStatus();
    BY_HANDLE_FILE_INFORMATION facts;
    if (!GetFileInformationByHandle(file, &facts)) return {};
    const bool folder = facts.dwFileAttributes & FILE_ATTRIBUTE_DIRECTORY;
    return FileStatus{!folder,
                      folder,
                      uint64_t(facts.nFileSizeHigh) << 32 | facts.nFileSizeLow,
                      to_date_ns(facts.ftLastWriteTime),
                      facts.dwVolumeSerialNumber,
                      uint64_t(facts.nFileIndexHigh) << 32 | facts.nFileIndexLow};
}

SharedFile open_system_file(const std::string& path, bool sealed) {
    const std::optional<FileStatus> status = system_environment().status(path);
    if (status && !status->regular) throw Error(path + " is not a regular file");
    const std::wstring name = unlimited_path(path);
    const Opener open = [&](DWORD sharing, DWORD flags) {
        return CreateFileW(name.c_str(), GENERIC_READ, sharing, nullptr, OPEN_EXISTING, flags, nullptr);
    };
    return std::make_shared<SystemFile>(path, open, sealed);
}

// That can be chosen only as a file is opened.
void stop_read_ahead(int) {}

SharedFile share_file(int descriptor, const std::string& path) {
    const auto file = reinterpret_cast<HANDLE>(_get_osfhandle(descriptor));
    const Opener open = [&](DWORD sharing, DWORD flags) { return ReOpenFile(file, GENERIC_READ, sharing, flags); };
    return std::make_shared<SystemFile>(real_path(file, path), open, false);
}

std::string stamp_file(const std::string& path) {
    const Handle file =
        own(CreateFileW(unlimited_path(path).c_str(), 0, kShareAll, nullptr, OPEN_EXISTING, 0, nullptr));
    if (!file) return path;
    const FileStatus status = status_of(file.get()).value_or(FileStatus());
    return real_path(file.get(), path) + format(" %" PRIu64 " %" PRIu64, status.size, status.modified_ns);
}

}  // namespace moe
