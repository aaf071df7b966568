#include "core/reader.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "core/layout.h"

namespace moe {
namespace {

constexpr int kMaxFailures = 3;
constexpr int kMaxInterruptions = 1000;
constexpr uint64_t kSpinNs = 2'000'000;  // most waits are shorter, and a sleeping core wakes slowly

uint64_t first_block(const Read& read) {
    return read.offset / read.shard->alignment() * read.shard->alignment();
}
uint64_t end_of(const Read& read) {
    return read.offset + read.bytes;
}

}  // namespace

std::string Read::describe_failure() const {
    if (error == kChanged) return shard->describe_change();
    return format("cannot read %s at byte %lu: %s", shard->path().c_str(), offset, describe_errno(error).c_str());
}

uint64_t chunk_bytes(const Settings& settings, uint64_t largest_part, uint32_t alignment) {
    const uint64_t whole = std::min(host_span(largest_part, alignment), GiB);
    return settings.chunk_bytes ? std::min(whole, round_up(settings.chunk_bytes, alignment)) : whole;
}

Reader::Reader(const DriveFactory& drive, Options options, Stats& stats, Log log)
    : options_(std::move(options)),
      stats_(stats),
      log_(std::move(log)),
      bounce_(options_.sink ? options_.depth * options_.chunk_bytes : 0),
      chunks_(options_.depth) {
    for (Chunk& chunk : chunks_) {
        if (options_.sink) chunk.bounce = bounce_.data() + idle_.size() * options_.chunk_bytes;
        idle_.push_back(&chunk);
    }
    batch_.reserve(options_.depth);
    drive_ = drive(options_.depth,
                   [this](Request& request, int64_t result) { complete(static_cast<Chunk&>(request), result); });
}

Reader::~Reader() {
    while (!stop(1'000'000'000)) {
    }
}

void Reader::want(Read& read, Priority priority) {
    const std::lock_guard lock(mutex_);
    if (read.state == Read::State::Ready) return;
    if (read.state != Read::State::Busy) {
        read.next_ = first_block(read);
        read.error = 0;
        read.state = Read::State::Busy;
    } else if (read.queued_ && read.priority_ <= priority) {
        return;
    }
    unlink(read);
    if (read.next_ < end_of(read) && !read.error) link(read, priority);
}

void Reader::kick() {
    const std::lock_guard lock(mutex_);
    issue();
}

void Reader::cancel(Read& read) {
    const std::lock_guard lock(mutex_);
    if (!read.queued_) return;
    unlink(read);
    settle(read);
}

uint64_t Reader::progress(const Read& read) {
    const std::lock_guard lock(mutex_);
    return read.state == Read::State::Busy    ? std::min(read.bytes, minus(read.next_, read.offset))
           : read.state == Read::State::Ready ? read.bytes
                                              : 0;
}

bool Reader::wait(const Read& read, uint64_t timeout_ns) {
    const auto settled = [&] { return read.state != Read::State::Busy; };
    for (const uint64_t start = now_ns(); !settled(); std::this_thread::yield()) {
        if (now_ns() - start < kSpinNs) continue;
        std::unique_lock lock(mutex_);
        return settled_.wait_for(lock, std::chrono::nanoseconds(timeout_ns), settled);
    }
    return true;
}

bool Reader::stop(uint64_t timeout_ns) {
    std::unique_lock lock(mutex_);
    for (Queue& queue : queues_) {
        while (Read* read = queue.first) {
            unlink(*read);
            settle(*read);
        }
    }
    return settled_.wait_for(lock, std::chrono::nanoseconds(timeout_ns),
                             [&] { return idle_.size() == chunks_.size(); });
}

void Reader::link(Read& read, Priority priority) {
    Queue& queue = queues_[int(priority)];
    read.priority_ = priority;
    read.queued_ = true;
    read.before_ = queue.last;
    read.after_ = nullptr;
    (queue.last ? queue.last->after_ : queue.first) = &read;
    queue.last = &read;
}

void Reader::unlink(Read& read) {
    if (!read.queued_) return;
    Queue& queue = queues_[int(read.priority_)];
    (read.before_ ? read.before_->after_ : queue.first) = read.after_;
    (read.after_ ? read.after_->before_ : queue.last) = read.before_;
    read.queued_ = false;
}

Read* Reader::most_urgent() const {
    if (Read* read = queues_[int(Priority::Demand)].first) return read;
    if (Read* read = queues_[int(Priority::Sweep)].first) return read;
    const bool room = in_flight_[int(Priority::Demand)] == 0 && in_flight_[int(Priority::Guess)] * 2 < options_.depth;
    return room ? queues_[int(Priority::Guess)].first : nullptr;
}

void Reader::issue() {
    batch_.clear();
    for (Read* read; !idle_.empty() && (read = most_urgent());) {
        if (idle_.size() == chunks_.size()) busy_since_ = now_ns();
        Chunk& chunk = *idle_.back();
        idle_.pop_back();
        chunk.read = read;
        chunk.priority = read->priority_;
        chunk.start = read->next_;
        chunk.end = std::min(chunk.start + options_.chunk_bytes, end_of(*read));
        chunk.memory = read->blocks ? read->blocks + (chunk.start - first_block(*read)) : chunk.bounce;
        chunk.failures = chunk.interruptions = 0;
        aim(chunk, chunk.start);
        batch_.push_back(&chunk);
        ++in_flight_[int(chunk.priority)];
        ++read->in_flight_;
        read->next_ = chunk.end;
        if (chunk.end == end_of(*read)) unlink(*read);
    }
    if (!batch_.empty()) drive_->submit(batch_.data(), batch_.size());
}

// A short read can leave a remainder that starts off a block, which only a buffered read can fetch.
void Reader::aim(Chunk& chunk, uint64_t from) {
    const Shard& shard = *chunk.read->shard;
    if (!shard.direct() && !std::exchange(warned_of_buffering_, true)) {
        log_(shard.path() +
             ": its filesystem refuses O_DIRECT, so reads are buffered and slower; ext4 and XFS allow it");
    }
    chunk.fd = shard.direct() && from % shard.alignment() == 0 ? shard.direct_fd() : shard.buffered_fd();
    chunk.offset = from;
    chunk.bytes = uint32_t(round_up(chunk.end, shard.alignment()) - from);
    chunk.into = chunk.memory + (from - chunk.start);
}

void Reader::complete(Chunk& chunk, int64_t result) {
    const Read& read = *chunk.read;
    if (result > 0) stats_.bytes_read += result;
    if (chunk.fd == read.shard->buffered_fd()) read.shard->drop_from_page_cache(chunk.offset, chunk.bytes);

    // A write changes the file's time before its bytes, so what was read before this check passes is good.
    int error = read.shard->unchanged() ? 0 : Read::kChanged;
    if (!error && (result <= 0 || chunk.offset + result < chunk.end)) {
        if (retry(chunk, result)) return;
        error = result < 0 ? int(-result) : EIO;
    }
    if (!error && !read.blocks) {
        const uint64_t from = std::max(chunk.start, read.offset);
        options_.sink(read, from - read.offset, chunk.memory + (from - chunk.start), chunk.end - from);
    }
    retire(chunk, error);
}

bool Reader::retry(Chunk& chunk, int64_t result) {
    const Shard& shard = *chunk.read->shard;
    if (result == -EINVAL && chunk.fd == shard.direct_fd()) {
        shard.give_up_direct();
    } else if (result == -EINTR || result == -EAGAIN || result == -ECANCELED) {  // the last: its submitter exited
        if (++chunk.interruptions == kMaxInterruptions) return false;
    } else if (result <= 0) {
        ++stats_.read_errors;
        if (++chunk.failures == kMaxFailures) return false;
    }
    const std::lock_guard lock(mutex_);
    aim(chunk, chunk.offset + std::max<int64_t>(result, 0));
    Request* again = &chunk;
    drive_->submit(&again, 1);
    return true;
}

void Reader::retire(Chunk& chunk, int error) {
    std::unique_lock lock(mutex_);
    Read& read = *chunk.read;
    const bool whole = !error && !read.error && read.in_flight_ == 1 && read.next_ == end_of(read);
    if (whole && read.blocks &&
        options_.finish) {  // the chunk still counts as in flight, so nothing else can settle it
        lock.unlock();
        options_.finish(read);
        lock.lock();
    }
    --read.in_flight_;
    --in_flight_[int(chunk.priority)];
    idle_.push_back(&chunk);
    const uint64_t now = now_ns();
    stats_.drive_ns += now - std::exchange(busy_since_, now);
    if (error) {
        read.error = error;
        unlink(read);
    }
    settle(read);
    issue();
}

void Reader::settle(Read& read) {
    if (read.in_flight_ > 0 || read.queued_) return;
    read.state = read.error                   ? Read::State::Failed
                 : read.next_ == end_of(read) ? Read::State::Ready
                                              : Read::State::Empty;
    settled_.notify_all();
}

}  // namespace moe
