// Goes through a file a large piece at a time, for whoever copies or checks one.
#pragma once

#include "engine/io/reader.h"

namespace moe {

class PieceReader {
public:
    static constexpr uint64_t kPieceBytes = 16 * MiB;

    PieceReader(Environment& environment, SharedFile file, uint64_t longest = kPieceBytes,
                std::shared_ptr<Pages> memory = nullptr);

    // Another reader may have it once this one has finished, which spares faulting it in again.
    const std::shared_ptr<Pages>& memory() const { return memory_; }

    // Returns at once, so that two files can be read side by side.
    void start(uint64_t offset, uint64_t bytes);
    // The bytes, which are good until the next start(). Throws an Error.
    std::string_view finish(const Impatience& impatient = {});

private:
    const Shards file_;
    std::shared_ptr<Pages> memory_;
    Stats uncounted_;
    Read read_;
    Reader::Owner reader_;
};

}  // namespace moe
