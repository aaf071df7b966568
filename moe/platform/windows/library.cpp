#include "platform/library.h"

#include "platform/windows/win32.h"

namespace moe {

std::filesystem::path library_folder() {
    HMODULE self = nullptr;
    GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_UNCHANGED_REFCOUNT,
                       reinterpret_cast<const wchar_t*>(library_folder), &self);
    std::wstring path(UNICODE_STRING_MAX_CHARS, 0);
    path.resize(GetModuleFileNameW(self, path.data(), DWORD(path.size())));
    return std::filesystem::path(path).parent_path();
}

}  // namespace moe
