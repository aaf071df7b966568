// Making files and folders.
#include "platform/windows/system.h"
// After windows.h, which it needs.
#include <sddl.h>

namespace moe {
namespace {

constexpr uint64_t kLongestWrite = 64 * MiB;

Handle create(const std::string& path, DWORD disposition, DWORD flags = FILE_ATTRIBUTE_NORMAL,
              SECURITY_ATTRIBUTES* security = nullptr) {
    const std::wstring name = unlimited_path(path);
    Handle file = own(CreateFileW(name.c_str(), GENERIC_WRITE, kShareAll, security, disposition, flags, nullptr));
    if (!file) fail_to("write", path);
    return file;
}

// For this user alone. A folder on another drive would otherwise let every account in.
class Private : public SECURITY_ATTRIBUTES {
public:
    explicit Private(const std::string& path) : SECURITY_ATTRIBUTES{sizeof(SECURITY_ATTRIBUTES), nullptr, false} {
        struct {
            TOKEN_USER token;
            BYTE room[SECURITY_MAX_SID_SIZE];
        } user;
        DWORD size;
        char* name = nullptr;
        if (!GetTokenInformation(GetCurrentProcessToken(), TokenUser, &user, sizeof user, &size) ||
            !ConvertSidToStringSidA(user.token.User.Sid, &name))
            fail_to("write", path);
        const std::string rules = format("D:P(A;OICI;FA;;;%s)(A;OICI;FA;;;SY)", name);
        LocalFree(name);
        if (!ConvertStringSecurityDescriptorToSecurityDescriptorA(rules.c_str(), SDDL_REVISION_1, &lpSecurityDescriptor,
                                                                  nullptr))
            fail_to("write", path);
    }
    ~Private() { LocalFree(lpSecurityDescriptor); }
    Private(const Private&) = delete;
};

class SystemOutput final : public Output {
public:
    SystemOutput(std::string path, Handle file) : path_(std::move(path)), file_(std::move(file)) {}

    void append(std::string_view bytes) override {
        for (DWORD written; !bytes.empty(); bytes.remove_prefix(written)) {
            const DWORD size = DWORD(std::min(bytes.size(), kLongestWrite));
            if (!WriteFile(file_.get(), bytes.data(), size, &written, nullptr)) fail_to("write", path_);
        }
    }

    void sync() override {
        if (!FlushFileBuffers(file_.get())) fail_to("write", path_);
    }
    void write_out() override { sync(); }

private:
    const std::string path_;
    const Handle file_;
};

// Windows deletes it with its last handle, so not even a kill leaves it behind.
class SystemScratch final : public Scratch {
public:
    explicit SystemScratch(const std::string& path) : path_(path) {
        Private security(path);
        file_ = create(path, CREATE_NEW, FILE_FLAG_DELETE_ON_CLOSE, &security);
    }

    std::string name() const override { return path_; }

private:
    const std::string path_;
    Handle file_;
};

}  // namespace

std::string folder_of(const std::string& path) {
    const std::string full = plain_path(unlimited_path(path));
    return full.substr(0, full.find_last_of('\\', full.size() - 2) + 1);
}

void make_folders(const std::string& folder) {
    const auto make = [&] { return CreateDirectoryW(unlimited_path(folder).c_str(), nullptr); };
    if (make() || GetLastError() != ERROR_PATH_NOT_FOUND) return;
    if (const std::string above = folder_of(folder); !above.empty() && above != folder) make_folders(above);
    make();
}

std::unique_ptr<Output> create_file(const std::string& path, uint64_t kept) {
    Handle file = create(path, kept ? OPEN_EXISTING : CREATE_ALWAYS);
    LARGE_INTEGER end;
    end.QuadPart = int64_t(kept);
    if (kept && !(SetFilePointerEx(file.get(), end, nullptr, FILE_BEGIN) && SetEndOfFile(file.get())))
        fail_to("write", path);
    return std::make_unique<SystemOutput>(path, std::move(file));
}

std::unique_ptr<Output> create_private_file(const std::string& path) {
    Private security(path);
    const std::string folder = folder_of(path), above = folder_of(folder);
    make_folders(folder_of(above));
    for (const std::string& each : {above, folder}) CreateDirectoryW(unlimited_path(each).c_str(), &security);
    return std::make_unique<SystemOutput>(path, create(path, CREATE_NEW, FILE_ATTRIBUTE_NORMAL, &security));
}

std::unique_ptr<Scratch> create_scratch(const std::string& path) {
    make_folders(folder_of(path));
    return std::make_unique<SystemScratch>(path);
}

}  // namespace moe
