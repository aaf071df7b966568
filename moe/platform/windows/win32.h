// Between our types and Windows' own.
#pragma once

#include <winsock2.h>
// After the above, which it would otherwise replace with an older one.
#include <windows.h>

#include <cstdint>
#include <memory>
#include <string>

namespace moe {

struct CloseHandleOf {
    void operator()(HANDLE handle) const { CloseHandle(handle); }
};
using Handle = std::unique_ptr<void, CloseHandleOf>;

// Some calls fail with null, and some with this.
inline Handle own(HANDLE handle) {
    return Handle(handle == INVALID_HANDLE_VALUE ? nullptr : handle);
}

constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

std::wstring to_utf16(std::string_view text);
std::string to_utf8(std::wstring_view text);

// The full path, in the form that has no limit of 260 characters.
std::wstring unlimited_path(const std::string& path);
// The same as people write it.
std::string plain_path(std::wstring_view path);

std::string describe_error(DWORD error);
int errno_of(DWORD error);
// Throws Missing or Error, with the thread's last error.
[[noreturn]] void fail_to(const char* action, const std::string& path);

uint64_t to_date_ns(FILETIME time);
FILETIME to_file_time(uint64_t date_ns);

}  // namespace moe
