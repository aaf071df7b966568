#include <fcntl.h>
#include <io.h>

#include <cstring>

#include "platform/windows/hooks.h"
#include "platform/windows/win32.h"

FILE* moe_open_stream(const char* path, const char* mode) {
    const bool updates = strchr(mode, '+'), reads = mode[0] == 'r', appends = mode[0] == 'a';
    const DWORD access = (reads || updates ? GENERIC_READ : 0) | (!reads || updates ? GENERIC_WRITE : 0);
    const DWORD disposition = reads ? OPEN_EXISTING : appends ? OPEN_ALWAYS : CREATE_ALWAYS;
    const std::wstring name = moe::unlimited_path(path);
    const HANDLE file =
        CreateFileW(name.c_str(), access, moe::kShareAll, nullptr, disposition, FILE_ATTRIBUTE_NORMAL, nullptr);
    if (file == INVALID_HANDLE_VALUE) {
        errno = moe::errno_of(GetLastError());
        return nullptr;
    }
    const int flags = _O_NOINHERIT | (strchr(mode, 'b') ? 0 : _O_TEXT) | (appends ? _O_APPEND : 0);
    const int descriptor = _open_osfhandle(reinterpret_cast<intptr_t>(file), flags);
    FILE* const stream = descriptor < 0 ? nullptr : _fdopen(descriptor, mode);
    if (!stream) descriptor < 0 ? CloseHandle(file) : _close(descriptor);
    return stream;
}
