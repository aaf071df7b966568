#include "conversations/store/prompt_reader.h"

namespace moe {
namespace {

constexpr size_t kFilesAhead = 6;
constexpr uint64_t kMostBytesAhead = 64 * MiB;

}  // namespace

std::optional<PromptReader::Fetch::Failure> PromptReader::Fetch::failure() {
    const std::lock_guard lock(mutex_);
    return failure_;
}

PromptReader::PromptReader(Environment& environment, std::shared_ptr<PromptWriter> writer,
                           std::shared_ptr<Progress> progress)
    : environment_(environment), writer_(std::move(writer)), work_(environment, std::move(progress)) {
    worker_ = environment.start_worker("moe-recall", [this] { return step(); });
}

void PromptReader::start(const std::shared_ptr<Search>& search) {
    add({search, nullptr});
}

void PromptReader::start(std::shared_ptr<Fetch> fetch) {
    add({{}, std::move(fetch)});
}

void PromptReader::add(Job job) {
    const std::lock_guard lock(mutex_);
    added_.push_back(std::move(job));
    ++jobs_left_;
    worker_->wake();
}

bool PromptReader::use_next(Fetch& fetch, const std::function<void(size_t, std::string_view)>& use) {
    std::unique_lock lock(fetch.mutex_);
    if (fetch.ready_.empty()) return false;
    const Fetch::Piece& piece = fetch.ready_.front();
    lock.unlock();
    use(fetch.used_, piece.payload);
    lock.lock();
    if (piece.memory) fetch.spare_ = piece.memory;
    fetch.ready_.pop_front();
    ++fetch.used_;
    worker_->wake();
    return true;
}

uint64_t PromptReader::step() {
    {
        const std::lock_guard lock(mutex_);
        jobs_.splice(jobs_.end(), added_);
    }
    bool more = false;
    for (auto job = jobs_.begin(); job != jobs_.end();) {
        work_.begin();
        if (const std::shared_ptr<Search> search = job->search.lock()) run(*search);
        const Outcome outcome = job->fetch ? advance(*job) : Outcome::Done;
        more |= outcome == Outcome::More;
        job = outcome == Outcome::Done ? jobs_.erase(job) : std::next(job);
        jobs_left_ -= outcome == Outcome::Done;
        work_.end();
    }
    return more ? 0 : Worker::kUntilWoken;
}

PromptTree& PromptReader::tree_of(const std::string& folder) {
    return trees_.try_emplace(folder, environment_, work_, folder).first->second;
}

void PromptReader::run(Search& search) {
    try {
        search.found = tree_of(search.folder).search(search.prompt, search.reach, writer_->queued());
        if (!search.inherited_folder.empty()) {
            Survey more = tree_of(search.inherited_folder).search(search.prompt, search.reach, {});
            search.found.ways.insert(search.found.ways.end(), more.ways.begin(), more.ways.end());
            search.found.cells.merge(more.cells);
            if (search.found.trouble.empty()) search.found.trouble = more.trouble;
        }
    } catch (const std::exception& error) {
        search.found.trouble = std::string("doing without the store for one request: ") + error.what();
    }
    search.done = true;
}

PromptReader::Reading PromptReader::begin_reading(Fetch& fetch, const PromptFile& file) {
    if (PromptWriter::Payload queued = writer_->queued_payload(file.id)) return {std::move(queued), nullptr};
    const SharedFile opened = environment_.open_sealed(file.path());
    if (opened->size() != file.bytes()) throw Damaged();
    std::unique_lock lock(fetch.mutex_);
    std::shared_ptr<Pages> spare = std::move(fetch.spare_);
    lock.unlock();
    auto reader = std::make_unique<PieceReader>(environment_, opened, file.bytes(), std::move(spare));
    reader->start(0, file.bytes());
    return {nullptr, std::move(reader)};
}

PromptReader::Outcome PromptReader::advance(Job& job) {
    Fetch& fetch = *job.fetch;
    const std::vector<SharedPromptFile>& files = fetch.files_;
    if (fetch.cancelled_) return Outcome::Done;
    std::unique_lock lock(fetch.mutex_);
    const size_t used = fetch.used_;
    lock.unlock();

    const PromptFile* file = nullptr;
    try {
        uint64_t ahead = 0;
        for (size_t i = used; i < std::min(files.size(), used + kFilesAhead) && ahead < kMostBytesAhead; ++i) {
            if (i == job.read + job.reading.size())
                job.reading.push_back(begin_reading(fetch, *(file = files[i].get())));
            ahead += files[i]->bytes();
        }
        if (job.reading.empty()) return Outcome::Blocked;
        file = files[job.read].get();
        Fetch::Piece piece{{}, nullptr, job.reading[0].queued};
        if (PieceReader* reader = job.reading[0].from_drive.get()) {
            piece.payload = file->payload_in(reader->finish([&](uint64_t) { return fetch.cancelled_.load(); }));
            piece.memory = reader->memory();
        } else {
            piece.payload = *piece.queued;
        }
        job.reading.pop_front();
        lock.lock();
        fetch.ready_.push_back(std::move(piece));
        return ++job.read == files.size() ? Outcome::Done : Outcome::More;
    } catch (const std::exception& error) {
        const std::string trouble = tree_of(file->folder).reject(*file, error);
        lock.lock();
        fetch.failure_ = {file->id, trouble};
        return Outcome::Done;
    }
}

}  // namespace moe
