#include "conversations/store/prompt_writer.h"

#include <algorithm>
#include <utility>

namespace moe {
namespace {

using Cause = PromptWriter::Loss::Cause;

constexpr uint64_t kPieceBytes = 4 * MiB;
constexpr uint64_t kGentlePause = 99;  // times as long as a piece took
constexpr uint64_t kNtfsTickNs = 100;
constexpr int kMostRetries = 4;
constexpr uint64_t kFirstRetryNs = 250 * kMillisecond;  // and each later one waits twice as long

// So that a file is older than those that it needs.
uint64_t time_of(const PromptFile& file, uint64_t date_ns) {
    return minus(date_ns, file.first * kMicrosecond + (file.kind != PromptFile::Kind::Cells) * kNtfsTickNs);
}

}  // namespace

PromptWriter::PromptWriter(Environment& environment, const std::string& root, uint64_t bound,
                           std::shared_ptr<Progress> progress, Log log, NotedModel model)
    : environment_(environment),
      log_(std::move(log)),
      work_(environment, std::move(progress)),
      bound_(environment, root, bound),
      notes_(environment, root, std::move(model), log_) {
    worker_ = environment.start_worker("moe-prompts", [this] { return step(); });
}

PromptWriter::~PromptWriter() {
    worker_.reset();
    close_output();
}

void PromptWriter::write(SharedPromptFile file, SharedPromptFile parent, std::string payload) {
    const std::lock_guard lock(mutex_);
    queued_bytes_ += payload.size();
    jobs_.push_back(
        {file, std::move(parent), std::make_shared<std::string>(std::move(payload)), uint64_t(file->written_ns)});
    ++jobs_left_;
    worker_->wake();
}

void PromptWriter::set_date(std::vector<SharedPromptFile> files, uint64_t date_ns) {
    if (files.empty()) return;
    const std::lock_guard lock(mutex_);
    datings_.push_back({std::move(files), date_ns});
    ++datings_left_;
    worker_->wake();
}

std::vector<PromptWriter::Loss> PromptWriter::take_losses() {
    const std::lock_guard lock(mutex_);
    return std::exchange(losses_, {});
}

void PromptWriter::set_gentle(bool gentle) {
    if (gentle_.exchange(gentle) && !gentle) worker_->wake();
}

void PromptWriter::hurry_to_close() {
    closing_ = true;
    gentle_ = false;
    worker_->wake();
}

std::vector<SharedPromptFile> PromptWriter::queued() {
    const std::lock_guard lock(mutex_);
    std::vector<SharedPromptFile> files;
    for (const Job& job : jobs_) files.push_back(job.file);
    return files;
}

PromptWriter::Payload PromptWriter::queued_payload(uint64_t id) {
    const std::lock_guard lock(mutex_);
    const auto found = std::find_if(jobs_.begin(), jobs_.end(), [&](const Job& job) { return job.file->id == id; });
    return found == jobs_.end() ? nullptr : found->payload;
}

uint64_t PromptWriter::step() {
    while (!dated()) set_dates();
    if (jobs_left_ == 0) return Worker::kUntilWoken;
    const uint64_t start = environment_.now_ns();
    const uint64_t due = closing_ ? 0 : std::max(retry_at_, gentle_ ? gentle_until_ : 0);
    if (start < due) return due - start;
    std::unique_lock lock(mutex_);
    const Job job = jobs_.front();
    lock.unlock();

    work_.begin();
    try {
        advance(job);
    } catch (const std::exception& error) {
        fail(error);
    }
    const uint64_t end = environment_.now_ns();
    gentle_until_ = end + kGentlePause * (end - start);
    work_.end();
    return 0;
}

void PromptWriter::set_dates() {
    std::unique_lock lock(mutex_);
    const Dating dating = std::move(datings_.front());
    datings_.pop_front();
    work_.begin();
    for (const SharedPromptFile& file : dating.files) {
        const auto job =
            std::find_if(jobs_.begin(), jobs_.end(), [&](const Job& each) { return each.file->id == file->id; });
        if (job != jobs_.end()) {
            job->date_ns = dating.date_ns;
            continue;
        }
        lock.unlock();
        const bool there = environment_.set_modified(file->path(), time_of(*file, dating.date_ns));
        lock.lock();
        if (!there) losses_.push_back({file->id, Cause::Missing});
    }
    --datings_left_;
    lock.unlock();
    work_.end();
}

// No fsync: the checksum catches what a power cut leaves.
void PromptWriter::advance(const Job& job) {
    if (!output_ && !begin_file(job)) return finish_job(Cause::Dropped);
    const std::string_view piece = std::string_view(*job.payload).substr(done_, kPieceBytes);
    output_->append(piece);
    output_->write_out();
    if ((done_ += piece.size()) == job.payload->size())
        finish_job(end_file(job) ? std::nullopt : std::optional(Cause::Missing));
}

bool PromptWriter::begin_file(const Job& job) {
    PromptFile file = *job.file;
    const auto is_orphan = [&] { return job.parent && !environment_.exists(job.parent->path()); };
    if (is_orphan() || !bound_.make_room(file.bytes(), time_of(file, job.date_ns))) return false;
    output_ = environment_.create_private(temporary_ = StoreBound::temporary_path(file));
    file.payload_checksum = checksum(*job.payload);
    output_->append(file.header());
    done_ = 0;
    return true;
}

// False if the user has cleared the store meanwhile.
bool PromptWriter::end_file(const Job& job) try {
    output_.reset();
    environment_.set_modified(temporary_, time_of(*job.file, job.date_ns));
    environment_.rename(temporary_, job.file->path());
    temporary_.clear();
    notes_.note(job.file->folder);
    written_bytes_ += job.file->bytes();
    failures_ = 0;
    failing_ = false;
    return true;
} catch (const Missing&) {
    return false;
}

void PromptWriter::fail(const std::exception& error) {
    close_output();
    if (!closing_ && failures_ < kMostRetries) {
        retry_at_ = environment_.now_ns() + (kFirstRetryNs << failures_++);
        return;
    }
    if (!failing_.exchange(true)) log_(std::string("conversations are not saved until this passes: ") + error.what());
    while (jobs_left_ > 0) finish_job(Cause::Failed);
}

void PromptWriter::close_output() {
    output_.reset();
    if (!temporary_.empty()) environment_.remove(std::exchange(temporary_, ""));
}

void PromptWriter::finish_job(std::optional<Cause> loss) {
    close_output();
    const std::lock_guard lock(mutex_);
    if (loss) losses_.push_back({jobs_.front().file->id, *loss});
    queued_bytes_ -= jobs_.front().payload->size();
    jobs_.pop_front();
    --jobs_left_;
}

}  // namespace moe
