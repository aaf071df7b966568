#include "server/prompt_writer.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <utility>

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kPieceBytes = 4 * MiB;
constexpr uint64_t kGentlePause = 99;  // times as long as a piece took
constexpr uint64_t kRestNs = 60 * kSecond, kRecountNs = 60 * kSecond;
constexpr time_t kAbandonedSeconds = 3600;
constexpr const char* kTemporaryName = "/writing-";

void require(bool worked) {
    if (!worked) throw Error(describe_errno(errno));
}

void write_all(int output, std::string_view bytes) {
    while (!bytes.empty()) {
        const ssize_t count = ::write(output, bytes.data(), bytes.size());
        require(count > 0 || errno == EINTR);
        bytes.remove_prefix(std::max<ssize_t>(count, 0));
    }
}

void set_time(const std::string& path, const PromptFile& file) {
    const uint64_t ns = minus(file.written_ns, file.first * kMicrosecond + (file.kind != PromptFile::Kind::Cells));
    const timespec times[2] = {{0, UTIME_OMIT}, {time_t(ns / kSecond), long(ns % kSecond)}};
    utimensat(AT_FDCWD, path.c_str(), times, 0);
}

}  // namespace

PromptWriter::PromptWriter(Environment& environment, std::string root, uint64_t bound, Log log)
    : environment_(environment),
      root_(std::move(root)),
      bound_(bound),
      log_(std::move(log)),
      progress_(environment.make_signal()) {
    worker_ = environment.start_worker("moe-prompts", [this] { return step(); });
}

PromptWriter::~PromptWriter() {
    worker_.reset();
    close_output();
}

void PromptWriter::write(PromptFile file, std::string payload) {
    queued_bytes_ += payload.size();
    add({{std::move(file)}, std::move(payload)});
}

void PromptWriter::set_age(std::vector<PromptFile> files, int64_t written_ns) {
    for (PromptFile& file : files) file.written_ns = written_ns;
    add({std::move(files), {}});
}

void PromptWriter::add(Job job) {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    ++jobs_left_;
    worker_->wake();
}

void PromptWriter::set_gentle(bool gentle) {
    if (gentle_.exchange(gentle) && !gentle) worker_->wake();
}

bool PromptWriter::hurry(const std::function<bool()>& holds, uint64_t until_ns) {
    if (holds()) return true;
    hurried_ = true;
    worker_->wake();
    const bool held = progress_->wait(holds, minus(until_ns, environment_.now_ns()), 0);
    hurried_ = false;
    if (!held) resting_until_ = environment_.now_ns() + kRestNs;
    return held;
}

bool PromptWriter::finish(const std::function<bool(const PromptFile&)>& needed, uint64_t until_ns) {
    std::unique_lock lock(mutex_);
    const auto last =
        std::find_if(jobs_.rbegin(), jobs_.rend(), [&](const Job& job) { return job.payload && needed(job.files[0]); });
    const uint64_t enough = jobs_done_ + (jobs_.rend() - last);
    lock.unlock();
    return hurry([&] { return jobs_done_ >= enough; }, until_ns);
}

std::vector<PromptFile> PromptWriter::queued() {
    const std::lock_guard lock(mutex_);
    std::vector<PromptFile> files;
    for (const Job& job : jobs_) {
        if (job.payload) files.push_back(job.files[0]);
    }
    return files;
}

uint64_t PromptWriter::step() {
    const uint64_t start = environment_.now_ns();
    if (idle()) return Worker::kUntilWoken;
    if (gentle_ && !hurried_ && start < paused_until_) return paused_until_ - start;
    std::unique_lock lock(mutex_);
    const Job& job = jobs_.front();
    lock.unlock();

    bool finished = true;
    try {
        if (job.payload && !resting()) finished = write_piece(job.files[0], *job.payload);
        for (size_t i = 0; !job.payload && i < job.files.size(); ++i) set_time(job.files[i].path(), job.files[i]);
    } catch (const std::exception& error) {
        if (!std::exchange(complained_, true)) log_("cannot write to " + root_ + ": " + error.what());
        resting_until_ = environment_.now_ns() + kRestNs;
    }
    const uint64_t end = environment_.now_ns();
    paused_until_ = end + kGentlePause * (end - start);
    if (!finished) return 0;

    close_output();
    queued_bytes_ -= job.payload ? job.payload->size() : 0;
    lock.lock();
    jobs_.pop_front();
    --jobs_left_;
    ++jobs_done_;
    progress_->notify();
    return 0;
}

// No fsync: the checksum catches what a power cut leaves.
bool PromptWriter::write_piece(PromptFile file, std::string_view payload) {
    if (output_ < 0) {
        make_room(file.bytes());
        fs::create_directories(fs::path(root_).parent_path());
        for (const std::string& folder : {root_, file.folder}) require(!mkdir(folder.c_str(), 0700) || errno == EEXIST);
        temporary_ = file.folder + kTemporaryName + "XXXXXX";
        require((output_ = mkostemp(temporary_.data(), O_CLOEXEC)) >= 0);
        file.payload_checksum = checksum(payload);
        write_all(output_, file.header());
        done_ = 0;
    }
    const std::string_view piece = payload.substr(done_, kPieceBytes);
    write_all(output_, piece);
    require(!sync_file_range(output_, 0, 0, SYNC_FILE_RANGE_WRITE_AND_WAIT) || errno == ENOSYS);
    posix_fadvise(output_, 0, 0, POSIX_FADV_DONTNEED);
    if ((done_ += piece.size()) < payload.size()) return false;

    set_time(temporary_, file);
    // The user may have cleared the store meanwhile.
    require(!rename(temporary_.c_str(), file.path().c_str()) || errno == ENOENT);
    written_bytes_ += file.bytes();
    complained_ = false;
    return true;
}

void PromptWriter::close_output() {
    if (output_ < 0) return;
    close(std::exchange(output_, -1));
    unlink(temporary_.c_str());
}

void PromptWriter::make_room(uint64_t bytes) {
    if (counted_at_ && environment_.now_ns() < counted_at_ + kRecountNs && (stored_bytes_ += bytes) <= bound_) return;
    counted_at_ = environment_.now_ns();
    stored_bytes_ = bytes;
    std::vector<std::tuple<time_t, long, uint64_t, fs::path>> found;
    std::error_code ignored;
    for (fs::recursive_directory_iterator entry(root_, ignored), end; entry != end; entry.increment(ignored)) {
        const fs::path& path = entry->path();
        struct stat facts;
        if (lstat(path.c_str(), &facts) || !S_ISREG(facts.st_mode)) continue;
        if (path.string().find(kTemporaryName, root_.size()) != std::string::npos) {
            if (time(nullptr) - facts.st_mtime > kAbandonedSeconds) fs::remove(path, ignored);
        } else if (PromptFile::named("", path.filename())) {
            found.emplace_back(facts.st_mtim.tv_sec, facts.st_mtim.tv_nsec, facts.st_size, path);
            stored_bytes_ += facts.st_size;
        }
    }
    if (stored_bytes_ <= bound_) return;
    std::sort(found.begin(), found.end());
    // A little more than it must, so that the next files need no such search.
    for (const auto& [seconds, ns, size, path] : found) {
        if (stored_bytes_ <= bound_ - bound_ / 64) break;
        fs::remove(path, ignored);
        rmdir(path.parent_path().c_str());
        stored_bytes_ -= size;
    }
}

}  // namespace moe
