#include "engine/io/row_reader.h"

#include <cstring>

namespace moe {
namespace {

// Rows have a queue of their own: in the experts' they would hold its places and move next to no bytes.
constexpr int kRowsInFlight = 32;

}  // namespace

RowReader::RowReader(Environment& environment, SharedFile file, uint64_t offset, uint64_t row_bytes,
                     const Settings& settings, Stats& stats, Log log)
    : file_{std::move(file)},
      offset_(offset),
      row_bytes_(row_bytes),
      stats_(stats),
      handler_{[](const Read& read, uint64_t at, const uint8_t* data, size_t size) {
                   memcpy(static_cast<const Row&>(read).content.get() + at, data, size);
               },
               {}} {
    Reader::Options options(settings, row_bytes, file_[0]->alignment());
    options.depth = kRowsInFlight;
    reader_ = Reader::open(environment, file_, std::move(options), own_, std::move(log));
}

void RowReader::want(const int32_t* rows, size_t count) {
    const std::lock_guard lock(mutex_);
    start(rows, count);
}

void RowReader::start(const int32_t* rows, size_t count) {
    for (const int32_t* id = rows; id != rows + count; ++id) {
        Row& row = rows_[*id];
        if (!row.content) {
            row.content.reset(new uint8_t[row_bytes_]);
            row.handler = &handler_;
            row.aim(file_, 0, offset_ + *id * row_bytes_, row_bytes_);
            stats_.table_bytes += row_bytes_;
        }
        // Asking again would send a row to the back of the queue.
        if (!std::exchange(row.wanted, true) || row.state == Read::State::Failed) reader_->want(row, {});
    }
    reader_->kick();
}

void RowReader::gather(const int32_t* rows, size_t count, const Impatience& impatient, const Use& use) {
    const std::lock_guard lock(mutex_);
    start(rows, count);
    for (size_t i = 0; i < count; ++i) {
        const Row& row = rows_.at(rows[i]);
        reader_->await(row, impatient);
        stats_.read_errors += own_.read_errors.exchange(0);
        reader_->require(row, impatient);
        use(i, row.content.get());
    }
}

void RowReader::forget() {
    const std::lock_guard lock(mutex_);
    for (auto row = rows_.begin(); row != rows_.end();) {
        reader_->cancel(row->second);
        row->second.wanted = false;
        row = row->second.state == Read::State::Busy ? std::next(row) : rows_.erase(row);
    }
}

}  // namespace moe
