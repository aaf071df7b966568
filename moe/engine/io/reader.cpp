// The reader's queues, and its life. reader_chunks.cpp takes chunks to the drives and back.
#include "engine/io/reader.h"

#include <cstring>
#include <map>

#include "engine/os/queue_paced.h"

namespace moe {
namespace {

constexpr uint64_t kSpinNs = 2 * kMillisecond;  // most waits are shorter, and a sleeping core wakes slowly
constexpr uint64_t kPatienceStepNs = 50 * kMillisecond;
constexpr uint64_t kDeadlineNs = 60 * kSecond;  // twice the kernel's NVMe timeout
constexpr int kMostCompleters = 8;              // enough to copy faster than any bus

}  // namespace

void Read::aim(const Shards& shards, int in_shard, uint64_t first, uint64_t count) {
    shard = in_shard;
    lead = first % shards[shard]->alignment();
    offset = first;
    bytes = count;
    state = State::Empty;
}

void Read::aim(const Index& index, int layer, int expert, int part) {
    const Part& wanted = index.layers[layer].parts[part];
    aim(index.shards, wanted.tensor.shard, wanted.offset(expert), wanted.bytes);
}

Reader::Options::Options(const Settings& settings, uint64_t longest_read, uint32_t alignment)
    : engine(settings.engine),
      depth(settings.reads_in_flight),
      chunk_bytes(std::min(block_span(longest_read, alignment), GiB)),
      pace(settings.pace) {
    if (settings.chunk_bytes) chunk_bytes = std::min(chunk_bytes, round_up(settings.chunk_bytes, alignment));
}

// The bounce buffers cost nothing unless they are used.
Reader::Drive::Drive(const Options& options, const Mirror* copies)
    : mirror(copies), bounce(std::make_shared<Pages>(options.depth * options.chunk_bytes)), chunks(options.depth) {
    for (Chunk& chunk : chunks) {
        chunk.drive = this;
        chunk.bounce = bounce->data() + idle.size() * options.chunk_bytes;
        idle.push_back(&chunk);
    }
    batch.reserve(options.depth);
}

Reader::Owner Reader::open(Environment& environment, Shards shards, Options options, Stats& stats, Log log) {
    return Owner(new Reader(environment, std::move(shards), std::move(options), stats, std::move(log)));
}

Reader::Reader(Environment& environment, Shards shards, Options options, Stats& stats, Log log)
    : environment_(environment),
      shards_(std::move(shards)),
      options_(std::move(options)),
      stats_(stats),
      log_(std::move(log)),
      settled_(environment.make_signal()) {
    std::map<uint64_t, Drive*> by_device;
    for (const SharedFile& shard : shards_) {
        Drive*& drive = by_device[shard->facts().device];
        drive_of_shard_.push_back(drive ? drive : drive = &add_drive(nullptr));
    }
    for (const Mirror& mirror : options_.mirrors) add_drive(&mirror);
}

Reader::Drive& Reader::add_drive(const Mirror* mirror) {
    // One line is enough to say that io_uring cannot be had. On tmpfs it would copy one read at a time.
    const bool threads = (!drives_.empty() && strcmp(engine(), "threads") == 0) ||
                         (options_.engine == Engine::Auto && shards_[0]->facts().in_memory);
    const int completers =
        options_.handlers_work || mirror ? std::clamp(environment_.cores() / 2, 2, kMostCompleters) : 1;
    const ReadQueue::Options queue{threads ? Engine::Threads : options_.engine, options_.depth,
                                   std::min(completers, options_.depth), log_};
    const auto completion = [this](Request& request, int64_t result) {
        complete(static_cast<Chunk&>(request), result);
    };
    Drive& drive = *drives_.emplace_back(std::make_unique<Drive>(options_, mirror));
    const std::vector<double>& pace = options_.pace;
    const size_t position = std::min(mirror ? 1 + mirror->position : 0, pace.size() - 1);
    drive.queue = pace.empty() ? environment_.open_queue(queue, completion)
                               : open_paced_queue(environment_, pace[position], queue, completion);
    return drive;
}

std::vector<std::shared_ptr<Pages>> Reader::bounce_buffers() const {
    std::vector<std::shared_ptr<Pages>> buffers;
    for (const auto& drive : drives_) buffers.push_back(drive->bounce);
    return buffers;
}

void Reader::Close::operator()(Reader* reader) const {
    std::shared_ptr<Reader> owned(reader);
    if (!reader->close()) reader->environment_.keep_forever(std::move(owned));
}

// False if a drive still holds a chunk.
bool Reader::close() {
    std::unique_lock lock(mutex_);
    closed_ = true;
    for (Queue& queue : queues_) {
        while (queue.first) unlink(*queue.first);
    }
    for (const auto& drive : drives_) {
        for (Chunk& chunk : drive->chunks) chunk.read = chunk.delivering ? chunk.read : nullptr;
    }
    lock.unlock();
    while (!settled_->wait([this] { return delivering_ == 0; }, kSecond, 0)) {
    }
    if (settled_->wait([this] { return in_flight_ == 0; }, kSecond, 0)) return true;
    log_("a drive has not answered a read, so the memory that it is for stays allocated until it does");
    return false;
}

void Reader::want(Read& read, Urgency urgency) {
    const std::lock_guard lock(mutex_);
    if (read.state == Read::State::Ready) return;
    if (read.state != Read::State::Busy || read.error_) {  // an earlier failure is not this caller's
        read.next_ = read.offset - read.lead;
        read.error_ = 0;
        read.state = Read::State::Busy;
    } else if (read.wanted_ && read.urgency_.priority < urgency.priority) {
        return;
    }
    unlink(read);
    read.wanted_ = true;
    read.urgency_ = urgency;
    link(read);
}

void Reader::kick() {
    const std::lock_guard lock(mutex_);
    issue();
}

void Reader::cancel(Read& read) {
    const std::lock_guard lock(mutex_);
    if (read.state != Read::State::Busy) return;
    read.wanted_ = false;
    unlink(read);
    settle(read);
}

uint64_t Reader::progress(const Read& read) {
    if (read.state == Read::State::Ready) return read.bytes;
    const std::lock_guard lock(mutex_);
    return read.state == Read::State::Busy || read.state == Read::State::Ready
               ? std::min(read.bytes, minus(read.next_, read.offset))
               : 0;
}

void Reader::await(const Read& read, const Impatience& impatient) {
    const auto settled = [&read] { return read.state != Read::State::Busy; };
    if (settled()) return;
    const uint64_t start = environment_.now_ns();
    for (uint64_t spin = kSpinNs; !settled_->wait(settled, kPatienceStepNs, spin); spin = 0) {
        drop_stalled_mirrors();
        const uint64_t waited = environment_.now_ns() - start;
        if (waited > kDeadlineNs || (impatient && impatient(waited))) {
            throw Error(format("gave up on a read of %s that stalled for %.1f s", shards_[read.shard]->path().c_str(),
                               double(waited) / kSecond));
        }
    }
}

void Reader::require(const Read& read, const Impatience& impatient) {
    await(read, impatient);
    if (read.state != Read::State::Ready) throw Error(describe_failure(read));
}

// Does nothing for a read that has no more to issue.
void Reader::link(Read& read) {
    if (!read.wanted_ || read.error_ || closed_ || read.next_ == read.offset + read.bytes) return;
    Queue& queue = queues_[int(read.urgency_.priority)];
    read.before_ = queue.last;
    while (read.before_ && read.before_->urgency_.due > read.urgency_.due) read.before_ = read.before_->before_;
    Read*& place = read.before_ ? read.before_->after_ : queue.first;
    read.after_ = std::exchange(place, &read);
    (read.after_ ? read.after_->before_ : queue.last) = &read;
    read.queued_ = true;
    queue.bytes += read.offset + read.bytes - read.next_;
}

void Reader::unlink(Read& read) {
    if (!std::exchange(read.queued_, false)) return;
    Queue& queue = queues_[int(read.urgency_.priority)];
    (read.before_ ? read.before_->after_ : queue.first) = read.after_;
    (read.after_ ? read.after_->before_ : queue.last) = read.before_;
    queue.bytes -= read.offset + read.bytes - read.next_;
}

void Reader::settle(Read& read) {
    if (read.in_flight_ > 0 || read.queued_) return;
    read.state = read.error_                              ? Read::State::Failed
                 : read.next_ == read.offset + read.bytes ? Read::State::Ready
                                                          : Read::State::Empty;
    settled_->notify();
}

std::string describe_change(const File& file) {
    return file.path() + " has changed since it was loaded (size or modification time): restore it or load it again";
}

std::string read_bytes(Environment& environment, const SharedFile& file, uint64_t offset, uint64_t bytes,
                       const Impatience& impatient) {
    std::string content(bytes, '\0');
    if (bytes == 0) return content;
    const Read::Handler append{
        [&](const Read&, uint64_t at, const uint8_t* data, size_t size) { memcpy(&content[at], data, size); }, {}};
    Read read;
    read.aim({file}, 0, offset, bytes);
    read.handler = &append;

    Reader::Options options;
    options.engine = Engine::Threads;
    options.depth = 1;
    options.chunk_bytes = round_up(MiB, file->alignment());
    options.buffered = true;
    Stats uncounted;
    const Reader::Owner reader = Reader::open(environment, {file}, options, uncounted, [](const std::string&) {});
    reader->want(read, {});
    reader->kick();
    reader->require(read, impatient);
    return content;
}

}  // namespace moe
