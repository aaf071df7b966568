// A chunk's way from a queued read to a drive, and back.
//
// A mirror's chunks always land in its own bounce buffer. So one that stalls can be forgotten and read again elsewhere,
// and its late bytes harm nothing.
#include <cmath>
#include <cstring>

#include "engine/base/conventions.h"
#include "engine/io/reader.h"

namespace moe {
namespace {

constexpr int kChanged = -1, kHandlerFailed = -2;
constexpr int kMaxFailures = 3;
constexpr int kMaxInterruptions = 1000;
constexpr uint64_t kMirrorSilenceNs = 900 * kMillisecond;  // less than it takes for an interrupt to fail a batch
constexpr uint64_t kRemeasureNs = 5 * kSecond;
// A demand waits behind the guesses in flight, so on a slow drive those go in smaller chunks.
constexpr double kGuessChunkNs = 150 * kMicrosecond;

}  // namespace

bool Reader::has_room(const Drive& drive, Priority priority) const {
    return !drive.dropped && !drive.idle.empty() && (priority < Priority::Guess || !drive.meter.is_fed());
}

void Reader::issue() {
    const uint64_t now = environment_.now_ns();
    for (Queue& queue : queues_) {
        const auto any_room = [&](Priority priority) {
            return std::any_of(drives_.begin(), drives_.end(), [&](auto& d) { return has_room(*d, priority); });
        };
        for (Read* read = queue.first; read && any_room(read->urgency_.priority);) {
            Read* const after = read->after_;
            if (!issue_chunk(*read, now) || !read->queued_) read = after;
        }
    }
    for (const auto& drive : drives_) {
        if (!drive->batch.empty()) drive->queue->submit(drive->batch.data(), drive->batch.size());
        drive->batch.clear();
    }
}

// False if the drive that would finish the read's next chunk first has no room for it.
bool Reader::issue_chunk(Read& read, uint64_t now) {
    const Priority priority = read.urgency_.priority;
    const uint64_t start = read.next_;
    uint64_t end = std::min(start + options_.chunk_bytes, read.offset + read.bytes);
    const auto time_to_finish = [&](const Drive& drive) {
        const DriveMeter& meter = drive.meter;
        if (meter.in_flight() == 0 && meter.silence(now) > kRemeasureNs) return 0.0;
        // A full drive would get to these bytes only in place of others that are waiting.
        return meter.time_for(meter.in_flight() + (has_room(drive, priority) ? end - start : backlog(priority)));
    };

    Drive* best = drive_of_shard_[read.shard];
    const File* file = shards_[read.shard].get();
    const uint32_t alignment = file->alignment();
    uint64_t at = start;
    for (const auto& drive : drives_) {
        if (!drive->mirror || drive->dropped) continue;
        const Copy& copy = drive->mirror->copies[read.shard];
        const Extent* extent = copy.extent_from(start);
        if (!extent) continue;
        const bool held = extent->start <= start;
        end = std::min(end, held ? extent->end : extent->start);
        if (!held || time_to_finish(*drive) >= time_to_finish(*best)) continue;
        best = drive.get();
        file = copy.file.get();
        at = extent->at + (start - extent->start);
    }
    if (!has_room(*best, priority)) return false;
    if (priority >= Priority::Guess) {
        const uint64_t bytes = std::max<uint64_t>(options_.chunk_bytes / 4, best->meter.bytes_in(kGuessChunkNs));
        end = std::min(end, start + round_up(bytes, alignment));
    }

    Chunk& chunk = *best->idle.back();
    best->idle.pop_back();
    chunk.read = &read;
    chunk.file = file;
    chunk.start = start;
    chunk.end = end;
    chunk.at = at;
    chunk.memory = read.blocks && !best->mirror ? read.data() - read.offset + start : chunk.bounce;
    chunk.issued_at = now;
    chunk.failures = chunk.interruptions = 0;
    aim(chunk, at);
    best->batch.push_back(&chunk);
    best->meter.issued(now, end - start);
    if (in_flight_++ == 0) busy_since_ = now;

    ++read.in_flight_;
    queues_[int(priority)].bytes -= end - start;
    read.next_ = end;
    if (end == read.offset + read.bytes) unlink(read);
    return true;
}

// A short read can leave a remainder that starts off a block, which only a buffered read can fetch.
void Reader::aim(Chunk& chunk, uint64_t from) {
    const File& file = *chunk.file;
    chunk.offset = from;
    chunk.bytes =
        uint32_t(round_up(chunk.end, shards_[chunk.read->shard]->alignment()) - chunk.start + chunk.at - from);
    chunk.into = chunk.memory + (from - chunk.at);
    const bool possible = !options_.buffered && file.direct(from, chunk.bytes);
    chunk.direct = possible && (from | chunk.bytes) % file.alignment() == 0;
    if (!possible && !options_.buffered && !std::exchange(warned_of_buffering_, true)) {
        log_(file.path() + ": its filesystem refuses " + kConventions.direct_reads +
             " or has compressed it, so reads are buffered and slower; pymoe doctor says what to do");
    }
}

void Reader::complete(Chunk& chunk, int64_t result) {
    if (!chunk.direct) chunk.file->drop_from_page_cache(chunk.offset, chunk.bytes);
    // A write changes the file's time before its bytes, so what was read before this check passes is good.
    int error = chunk.file->unchanged() ? 0 : kChanged;

    std::unique_lock lock(mutex_);
    if (!chunk.read) return retire(chunk, 0);
    if (result > 0) stats_.bytes_read += result;
    if (result > 0 && chunk.drive->mirror) stats_.mirror_bytes += result;
    if (!error && (result <= 0 || chunk.offset + result < chunk.at + (chunk.end - chunk.start))) {
        if (retry(chunk, result)) return;
        error = result < 0 ? int(-result) : EIO;
    }
    if (error && chunk.drive->mirror) {
        drop_mirror(*chunk.drive,
                    error == kChanged ? "it has changed" : "a read failed (" + describe_errno(error) + ")");
        return retire(chunk, 0);
    }
    retire(chunk, error ? error : deliver(chunk, lock));
}

bool Reader::retry(Chunk& chunk, int64_t result) {
    if (result == -EINVAL && chunk.direct) {
        chunk.file->give_up_direct();
    } else if (result == -EINTR || result == -EAGAIN || result == -ECANCELED) {  // the last: its submitter exited
        if (++chunk.interruptions == kMaxInterruptions) return false;
    } else if (result <= 0) {
        ++stats_.read_errors;
        if (++chunk.failures == kMaxFailures) return false;
    }
    aim(chunk, chunk.offset + std::max<int64_t>(result, 0));
    Request* again = &chunk;
    chunk.drive->queue->submit(&again, 1);
    return true;
}

// Runs the copies and the handler without the lock. The chunk still counts as in flight, so the read cannot settle.
int Reader::deliver(Chunk& chunk, std::unique_lock<std::mutex>& lock) {
    const Read& read = *chunk.read;
    const auto unlocked = [&](const auto& work) {
        chunk.delivering = true;
        ++delivering_;
        lock.unlock();
        std::optional<std::string> failure;
        try {
            work();
        } catch (const std::exception& error) {
            failure = error.what();
        }
        lock.lock();
        chunk.delivering = false;
        if (failure) handler_error_ = *failure;
        --delivering_;
        return !failure;
    };
    const auto copy_out = [&] {
        const uint64_t from = std::max(chunk.start, read.offset), at = from - read.offset;
        const uint8_t* data = chunk.bounce + (from - chunk.start);
        if (!read.blocks) return read.handler->write(read, at, data, chunk.end - from);
        memcpy(read.data() + at, data, chunk.end - from);
    };
    if (chunk.memory == chunk.bounce && !unlocked(copy_out)) return kHandlerFailed;

    const bool whole = !read.error_ && read.in_flight_ == 1 && read.next_ == read.offset + read.bytes;
    const bool finishes = whole && !closed_ && read.handler && read.handler->finish;
    return finishes && !unlocked([&] { read.handler->finish(read); }) ? kHandlerFailed : 0;
}

void Reader::retire(Chunk& chunk, int error) {
    const uint64_t now = environment_.now_ns();
    Read* const read = std::exchange(chunk.read, nullptr);
    chunk.drive->idle.push_back(&chunk);
    chunk.drive->meter.completed(now, chunk.end - chunk.start, chunk.issued_at);
    --in_flight_;
    if (closed_) {
        if (in_flight_ == 0) options_.memory.clear();
        return settled_->notify();
    }
    stats_.drive_ns += now - std::exchange(busy_since_, now);
    if (read) {
        --read->in_flight_;
        if (error) {
            read->error_ = error;
            unlink(*read);
        }
        settle(*read);
    }
    issue();
}

void Reader::drop_stalled_mirrors() {
    if (options_.mirrors.empty()) return;
    const std::lock_guard lock(mutex_);
    for (const auto& drive : drives_) {
        const DriveMeter& meter = drive->meter;
        if (drive->mirror && meter.in_flight() > 0 && meter.silence(environment_.now_ns()) > kMirrorSilenceNs)
            drop_mirror(*drive, "it has stalled");
    }
    issue();
}

// Its chunks' reads go back to where those began, and on from the other drives.
void Reader::drop_mirror(Drive& drive, const std::string& cause) {
    if (std::exchange(drive.dropped, true)) return;
    log_("dropping the mirror " + drive.mirror->name + ": " + cause);
    for (Chunk& chunk : drive.chunks) {
        if (!chunk.read || chunk.delivering) continue;
        Read& read = *std::exchange(chunk.read, nullptr);
        unlink(read);
        read.next_ = std::min(read.next_, chunk.start);
        --read.in_flight_;
        link(read);
        settle(read);
    }
}

std::string Reader::describe_failure(const Read& read) {
    const std::lock_guard lock(mutex_);
    const File& file = *shards_[read.shard];
    if (read.error_ == kChanged) return describe_change(file);
    return format("cannot read %s at byte %" PRIu64 ": %s", file.path().c_str(), read.offset,
                  (read.error_ == kHandlerFailed ? handler_error_ : describe_errno(read.error_)).c_str());
}

}  // namespace moe
