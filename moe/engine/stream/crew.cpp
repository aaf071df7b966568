#include "engine/stream/crew.h"

#include <algorithm>
#include <utility>

#include "engine/base/numbers.h"

namespace moe {
namespace {

constexpr uint64_t kTileBytes = 32 * KiB;
// Waking takes as long as an expert does, so the threads stay awake from one token to the next.
constexpr uint64_t kSpinNs = 3 * kMillisecond, kSleepNs = 3600 * kSecond;

}  // namespace

Crew::Crew(Environment& environment, size_t most_pieces, int threads)
    : environment_(environment),
      work_(environment.make_signal()),
      done_(environment.make_signal()),
      pieces_(most_pieces) {
    for (int i = 1; i < threads; ++i)
        workers_.push_back(environment.start_worker("moe-compute", [this] { return step(); }));
}

Crew::~Crew() {
    stopping_ = true;
    work_->notify();
    workers_.clear();
}

uint64_t Crew::step() {
    work_->wait([this] { return has_work() || stopping_; }, kSleepNs, kSpinNs);
    help();
    return stopping_ ? Worker::kUntilWoken : 0;
}

void Crew::begin(Task task, uint64_t piece_bytes) {
    task_ = task;
    first_tile_ = added_;
    tiles_of_piece_ = std::max<uint64_t>(1, piece_bytes / kTileBytes);
}

void Crew::add(const Piece& piece) {
    if (finished_ == added_) close_span();
    if (!busy_since_) busy_since_ = environment_.now_ns();
    pieces_[(added_ - first_tile_) / tiles_of_piece_] = piece;
    effort_.bytes += piece.rows * piece.row_bytes;
    added_ += tiles_of_piece_;
    work_->notify();
}

void Crew::help() {
    uint64_t done = 0;
    for (uint64_t tile = taken_; tile < added_;) {
        if (!taken_.compare_exchange_weak(tile, tile + 1)) continue;
        const Piece& piece = pieces_[(tile - first_tile_) / tiles_of_piece_];
        const uint64_t index = (tile - first_tile_) % tiles_of_piece_;
        const auto first = int32_t(piece.rows * index / tiles_of_piece_),
                   end = int32_t(piece.rows * (index + 1) / tiles_of_piece_);
        task_.run(task_.context, piece.position, piece.part, piece.weights + first * piece.row_bytes, first,
                  end - first);
        ++done;
        tile = taken_;
    }
    if (done == 0) return;
    finished_at_ = environment_.now_ns();
    if ((finished_ += done) == added_) done_->notify();
}

void Crew::close_span() {
    if (const auto since = std::exchange(busy_since_, {})) effort_.ns += minus(finished_at_, *since);
}

Crew::Effort Crew::finish() {
    help();
    // The time that this thread takes to get its core back is part of the cost.
    for (const auto is_done = [this] { return finished_ == added_; }; !is_done(); finished_at_ = environment_.now_ns())
        done_->wait(is_done, kSleepNs, Signal::kShortSpinNs);
    close_span();
    return std::exchange(effort_, {});
}

}  // namespace moe
