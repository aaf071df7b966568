#include "platform/windows/system.h"
// After windows.h, which it needs.
#include <shlobj.h>

namespace moe {
namespace {

constexpr int kMostRenames = 20;
constexpr DWORD kBetweenRenamesMs = 50;
constexpr DWORD kHighResolution = 2;  // CREATE_WAITABLE_TIMER_HIGH_RESOLUTION, which older headers do not name

Handle open_attributes(const std::string& path, DWORD access) {
    const std::wstring name = unlimited_path(path);
    return own(
        CreateFileW(name.c_str(), access, kShareAll, nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr));
}

class System final : public SystemBase {
public:
    std::optional<FileStatus> status(const std::string& path) override {
        const Handle file = open_attributes(path, FILE_READ_ATTRIBUTES);
        return file ? status_of(file.get()) : std::nullopt;
    }

    std::vector<std::string> list(const std::string& folder) override {
        const std::wstring pattern = unlimited_path(folder + "/*");
        WIN32_FIND_DATAW entry;
        const HANDLE search =
            FindFirstFileExW(pattern.c_str(), FindExInfoBasic, &entry, FindExSearchNameMatch, nullptr, 0);
        if (search == INVALID_HANDLE_VALUE && errno_of(GetLastError()) == ENOENT) return {};
        if (search == INVALID_HANDLE_VALUE) fail_to("list", folder);
        const std::unique_ptr<void, decltype(&FindClose)> closed(search, FindClose);
        std::vector<std::string> names;
        do {
            const std::string name = to_utf8(entry.cFileName);
            if (name != "." && name != "..") names.push_back(name);
        } while (FindNextFileW(search, &entry));
        if (GetLastError() != ERROR_NO_MORE_FILES) fail_to("list", folder);
        return names;
    }

    std::string absolute(const std::string& path) override { return plain_path(unlimited_path(path)); }
    SharedFile open(const std::string& path) override { return open_system_file(path, false); }
    SharedFile open_sealed(const std::string& path) override { return open_system_file(path, true); }
    std::unique_ptr<Output> create(const std::string& path, uint64_t kept) override { return create_file(path, kept); }
    std::unique_ptr<Output> create_private(const std::string& path) override { return create_private_file(path); }

    std::unique_ptr<Scratch> make_scratch() override {
        require(!cache_folder().empty(), "there is no folder for a waiting request's state: set XDG_CACHE_HOME");
        return create_scratch(cache_folder() + format("/parked-%016" PRIx64, random_seed()));
    }

    bool set_modified(const std::string& path, uint64_t date_ns) override {
        const Handle file = open_attributes(path, FILE_WRITE_ATTRIBUTES);
        if (!file) return errno_of(GetLastError()) != ENOENT;
        const FILETIME time = to_file_time(date_ns);
        SetFileTime(file.get(), nullptr, nullptr, &time);
        return true;
    }

    void replace(const std::string& path, std::string_view content) override {
        make_folders(folder_of(path));
        const std::string draft = path + format(".%016" PRIx64, random_seed());
        try {
            std::unique_ptr<Output> output = create(draft, 0);
            output->append(content);
            output->sync();
            output.reset();
            rename(draft, path);
        } catch (const Error&) {
            remove(draft);
            throw;
        }
    }

    // A file that is open cannot be replaced, and virus scanners open each new one for a moment.
    void rename(const std::string& from, const std::string& to) override {
        const std::wstring source = unlimited_path(from), target = unlimited_path(to);
        for (int tries = 1; !MoveFileExW(source.c_str(), target.c_str(), MOVEFILE_REPLACE_EXISTING); ++tries) {
            if (errno_of(GetLastError()) != EACCES) fail_to("write", to);
            if (tries == kMostRenames)
                throw Error("cannot write " + to + ": it is read-only, or a program has it open");
            Sleep(kBetweenRenamesMs);
        }
    }

    void remove(const std::string& path) override {
        const std::wstring name = unlimited_path(path);
        if (!DeleteFileW(name.c_str())) RemoveDirectoryW(name.c_str());
    }

    // As pymoe/system/folders.py has it.
    std::string cache_folder() override {
        const Variables variables = process_variables();
        if (const char* chosen = variables("XDG_CACHE_HOME"); chosen && *chosen)
            return absolute(std::string(chosen) + "/pymoe");
        wchar_t local[MAX_PATH];
        if (FAILED(SHGetFolderPathW(nullptr, CSIDL_LOCAL_APPDATA, nullptr, SHGFP_TYPE_CURRENT, local))) return "";
        return absolute(to_utf8(local) + "/pymoe");
    }

    std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options,
                                          ReadQueue::Completion completion) override {
        if (options.engine == Engine::Threads) return open_thread_queue(options.depth, completion);
        if (options.engine == Engine::Uring) options.log("io_uring needs Linux; reading with overlapped I/O instead");
        return open_overlapped_queue(options, completion);
    }

    uint64_t now_ns() override {
        LARGE_INTEGER ticks, rate;
        QueryPerformanceCounter(&ticks);
        QueryPerformanceFrequency(&rate);
        return ticks.QuadPart / rate.QuadPart * kSecond + ticks.QuadPart % rate.QuadPart * kSecond / rate.QuadPart;
    }

    // Sleep() would round up to 16 ms.
    void sleep_until(uint64_t ns) override {
        if (ns <= now_ns()) return;
        const Handle timer = own(CreateWaitableTimerExW(nullptr, nullptr, kHighResolution, TIMER_ALL_ACCESS));
        for (uint64_t left; (left = minus(ns, now_ns())) > 0;) {
            LARGE_INTEGER due;
            due.QuadPart = -int64_t(left / 100 + 1);
            if (SetWaitableTimer(timer.get(), &due, 0, nullptr, nullptr, false))
                WaitForSingleObject(timer.get(), INFINITE);
            else
                Sleep(1);
        }
    }

    HostMemory memory() override { return read_host_memory(); }
    int cores() override { return usable_cores(); }
};

}  // namespace

Environment& system_environment() {
    static Environment* const system = new System;
    return *system;
}

}  // namespace moe
