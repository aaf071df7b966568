// Reads scattered rows of a table that stays on the drive. Any thread may call it.
#pragma once

#include <unordered_map>

#include "engine/io/reader.h"

namespace moe {

class RowReader {
public:
    // What a row takes while it is kept, besides its bytes.
    static constexpr uint64_t kRowOverhead = sizeof(Read) + 80;
    using Use = std::function<void(size_t position, const uint8_t* row)>;

    RowReader(Environment& environment, SharedFile file, uint64_t offset, uint64_t row_bytes, const Settings& settings,
              Stats& stats, Log log);

    // Starts on those that it does not have.
    void want(const int32_t* rows, size_t count);
    // Hands each over, in order. Throws an Error.
    void gather(const int32_t* rows, size_t count, const Impatience& impatient, const Use& use);
    // Frees the rows, except those that a drive has yet to answer for.
    void forget();

private:
    struct Row : Read {
        std::unique_ptr<uint8_t[]> content;
        bool wanted = false;
    };

    void start(const int32_t* rows, size_t count);

    const Shards file_;
    const uint64_t offset_, row_bytes_;
    Stats& stats_;
    Stats own_;  // so that rows do not count as experts
    const Read::Handler handler_;
    std::mutex mutex_;
    std::unordered_map<int32_t, Row> rows_;
    Reader::Owner reader_;
};

}  // namespace moe
