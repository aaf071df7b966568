#include "platform/windows/win32.h"

#include "engine/base/text.h"

namespace moe {
namespace {

constexpr std::wstring_view kUnlimited = LR"(\\?\)", kUnlimitedShare = LR"(\\?\UNC\)", kDevice = LR"(\\.\)";
constexpr std::wstring_view kShare = LR"(\\)";
constexpr uint64_t kTickNs = 100, kTicksBefore1970 = 116'444'736'000'000'000;

bool starts_with(std::wstring_view text, std::wstring_view start) {
    return text.substr(0, start.size()) == start;
}

}  // namespace

std::wstring to_utf16(std::string_view text) {
    std::wstring wide(text.size(), 0);
    wide.resize(MultiByteToWideChar(CP_UTF8, 0, text.data(), int(text.size()), wide.data(), int(wide.size())));
    return wide;
}

std::string to_utf8(std::wstring_view text) {
    std::string narrow(3 * text.size(), 0);
    narrow.resize(WideCharToMultiByte(CP_UTF8, 0, text.data(), int(text.size()), narrow.data(), int(narrow.size()),
                                      nullptr, nullptr));
    return narrow;
}

// Windows takes such a path as it is, so slashes and dots must be resolved first.
std::wstring unlimited_path(const std::string& path) {
    const std::wstring given = to_utf16(plain_path(to_utf16(path)));
    std::wstring full(GetFullPathNameW(given.c_str(), 0, nullptr, nullptr), 0);
    full.resize(GetFullPathNameW(given.c_str(), DWORD(full.size()), full.data(), nullptr));
    if (full.empty() || starts_with(full, kDevice) || starts_with(full, kUnlimited)) return full;
    return starts_with(full, kShare) ? full.replace(0, kShare.size(), kUnlimitedShare) : full.insert(0, kUnlimited);
}

std::string plain_path(std::wstring_view path) {
    if (starts_with(path, kUnlimitedShare)) return to_utf8(kShare) + to_utf8(path.substr(kUnlimitedShare.size()));
    const bool has_letter = starts_with(path, kUnlimited) && path.find(L':') == kUnlimited.size() + 1;
    return to_utf8(has_letter ? path.substr(kUnlimited.size()) : path);
}

std::string describe_error(DWORD error) {
    wchar_t text[512];
    const DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS | FORMAT_MESSAGE_MAX_WIDTH_MASK;
    const DWORD length = FormatMessageW(flags, nullptr, error, 0, text, DWORD(std::size(text)), nullptr);
    const std::string said = to_utf8({text, length});
    return length ? said.substr(0, said.find_last_not_of(". \r\n") + 1) : format("Windows' error %lu", error);
}

// The reader acts on EINVAL, EAGAIN and ECANCELED, so only those errors may become them that mean the same.
int errno_of(DWORD error) {
    switch (error) {
        case ERROR_FILE_NOT_FOUND:
        case ERROR_PATH_NOT_FOUND:
        case ERROR_INVALID_NAME:
        case ERROR_INVALID_DRIVE:
        case ERROR_DIRECTORY:
        case ERROR_DELETE_PENDING:
            return ENOENT;
        case ERROR_ACCESS_DENIED:
        case ERROR_SHARING_VIOLATION:
        case ERROR_LOCK_VIOLATION:
            return EACCES;
        case ERROR_INVALID_PARAMETER:
            return EINVAL;
        case ERROR_OPERATION_ABORTED:
            return ECANCELED;
        case ERROR_INVALID_USER_BUFFER:  // too many reads are under way
        case ERROR_NOT_ENOUGH_MEMORY:
        case ERROR_NOT_ENOUGH_QUOTA:
        case ERROR_NO_SYSTEM_RESOURCES:
        case ERROR_WORKING_SET_QUOTA:
            return EAGAIN;
        case ERROR_DEVICE_NOT_CONNECTED:
        case ERROR_FILE_INVALID:
        case ERROR_NOT_READY:
            return ENODEV;
        default:
            return EIO;
    }
}

void fail_to(const char* action, const std::string& path) {
    const DWORD error = GetLastError();
    const std::string text = format("cannot %s %s: ", action, path.c_str());
    if (errno_of(error) == ENOENT) throw Missing(text + describe_errno(ENOENT));
    throw Error(text + describe_error(error));
}

uint64_t to_date_ns(FILETIME time) {
    return minus(uint64_t(time.dwHighDateTime) << 32 | time.dwLowDateTime, kTicksBefore1970) * kTickNs;
}

FILETIME to_file_time(uint64_t date_ns) {
    const uint64_t ticks = date_ns / kTickNs + kTicksBefore1970;
    return {DWORD(ticks), DWORD(ticks >> 32)};
}

}  // namespace moe
