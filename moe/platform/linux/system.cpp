#include "platform/linux/system.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <thread>

namespace moe {
namespace {

namespace fs = std::filesystem;
using std::chrono::nanoseconds;
using Clock = std::chrono::steady_clock;

[[noreturn]] void cannot_write(const std::string& path) {
    const int error = errno;
    const std::string text = "cannot write " + path + ": " + describe_errno(error);
    if (error == ENOENT) throw Missing(text);
    throw Error(text);
}

class SystemOutput final : public Output {
public:
    SystemOutput(std::string path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {
        if (descriptor_ < 0) cannot_write(path_);
    }
    ~SystemOutput() override { close(descriptor_); }

    void append(std::string_view bytes) override {
        while (!bytes.empty()) {
            const ssize_t written = write(descriptor_, bytes.data(), bytes.size());
            if (written < 0 && errno != EINTR) cannot_write(path_);
            bytes.remove_prefix(std::max<ssize_t>(written, 0));
        }
    }

    void sync() override {
        if (fsync(descriptor_) != 0) cannot_write(path_);
        posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    }

    void write_out() override {
        if (sync_file_range(descriptor_, 0, 0, SYNC_FILE_RANGE_WRITE_AND_WAIT) != 0 && errno != ENOSYS)
            cannot_write(path_);
        posix_fadvise(descriptor_, 0, 0, POSIX_FADV_DONTNEED);
    }

private:
    const std::string path_;
    const int descriptor_;
};

// Unlinked at once, so that not even a kill leaves it behind.
class SystemScratch final : public Scratch {
public:
    explicit SystemScratch(const std::string& folder) {
        std::error_code ignored;
        fs::create_directories(folder, ignored);
        std::string path = folder + "/parked-XXXXXX";
        if ((descriptor_ = mkostemp(path.data(), O_CLOEXEC)) < 0) cannot_write("to " + folder);
        unlink(path.c_str());
    }
    ~SystemScratch() override { close(descriptor_); }

    std::string name() const override { return descriptor_path(descriptor_); }

private:
    int descriptor_;
};

class System final : public SystemBase {
public:
    std::optional<FileStatus> status(const std::string& path) override {
        struct stat facts;
        if (stat(path.c_str(), &facts) != 0) return {};
        return FileStatus{S_ISREG(facts.st_mode), S_ISDIR(facts.st_mode), uint64_t(facts.st_size),
                          modification_ns(facts), facts.st_dev,           facts.st_ino};
    }

    std::vector<std::string> list(const std::string& folder) override {
        std::vector<std::string> names;
        std::error_code error;
        for (fs::directory_iterator entry(folder, error), end; entry != end; entry.increment(error))
            names.push_back(entry->path().filename());
        if (error && error != std::errc::no_such_file_or_directory && error != std::errc::not_a_directory)
            throw Error("cannot list " + folder + ": " + error.message());
        return names;
    }

    std::string absolute(const std::string& path) override { return fs::absolute(path); }
    SharedFile open(const std::string& path) override { return open_system_file(path, false); }
    SharedFile open_sealed(const std::string& path) override { return open_system_file(path, true); }

    std::unique_ptr<Output> create(const std::string& path, uint64_t kept) override {
        if (kept && truncate(path.c_str(), kept) != 0) cannot_write(path);
        const int flags = O_WRONLY | O_CLOEXEC | O_CREAT | (kept ? O_APPEND : O_TRUNC);
        return std::make_unique<SystemOutput>(path, ::open(path.c_str(), flags, 0666));
    }

    std::unique_ptr<Output> create_private(const std::string& path) override {
        const fs::path folder = fs::path(path).parent_path(), above = folder.parent_path();
        std::error_code ignored;
        fs::create_directories(above.parent_path(), ignored);
        for (const fs::path& each : {above, folder}) {
            if (mkdir(each.c_str(), 0700) != 0 && errno != EEXIST) cannot_write(each);
        }
        return std::make_unique<SystemOutput>(path,
                                              ::open(path.c_str(), O_WRONLY | O_CLOEXEC | O_CREAT | O_EXCL, 0600));
    }

    // Not in /tmp, which is often RAM.
    std::unique_ptr<Scratch> make_scratch() override {
        return std::make_unique<SystemScratch>(cache_folder().empty() ? "/var/tmp" : cache_folder());
    }

    bool set_modified(const std::string& path, uint64_t date_ns) override {
        const timespec times[2] = {{0, UTIME_OMIT}, {time_t(date_ns / kSecond), long(date_ns % kSecond)}};
        return utimensat(AT_FDCWD, path.c_str(), times, 0) == 0 || errno != ENOENT;
    }

    void replace(const std::string& path, std::string_view content) override {
        std::error_code ignored;
        fs::create_directories(fs::path(path).parent_path(), ignored);
        std::string draft = path + ".XXXXXX";
        SystemOutput output(path, mkostemp(draft.data(), O_CLOEXEC));
        try {
            output.append(content);
            output.sync();
            rename(draft, path);
        } catch (const Error&) {
            unlink(draft.c_str());
            throw;
        }
    }

    void rename(const std::string& from, const std::string& to) override {
        if (::rename(from.c_str(), to.c_str()) != 0) cannot_write(to);
    }

    void remove(const std::string& path) override { ::remove(path.c_str()); }

    std::string cache_folder() override {
        const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
        if (cache && *cache) return fs::path(cache) / "pymoe";
        return home && *home ? fs::path(home) / ".cache/pymoe" : "";
    }

    std::unique_ptr<ReadQueue> open_queue(const ReadQueue::Options& options,
                                          ReadQueue::Completion completion) override {
        try {
            if (options.engine != Engine::Threads) return open_uring_queue(options, completion);
        } catch (const Error& error) {
            options.log(std::string(error.what()) + "; reading with threads instead");
        }
        return open_thread_queue(options.depth, completion);
    }

    uint64_t now_ns() override { return nanoseconds(Clock::now().time_since_epoch()).count(); }
    void sleep_until(uint64_t ns) override { std::this_thread::sleep_until(Clock::time_point(nanoseconds(ns))); }

    HostMemory memory() override { return read_host_memory(); }
    int cores() override { return usable_cores(); }
};

}  // namespace

Environment& system_environment() {
    static Environment* const system = new System;
    return *system;
}

}  // namespace moe
