#include "engine/io/unfinished.h"

#include <algorithm>
#include <map>

#include "engine/base/text.h"
#include "engine/io/reader.h"

namespace moe {
namespace {

constexpr uint64_t kSmallestHole = 64 * KiB;
constexpr uint64_t kLargestBlock = MiB;  // of a filesystem, so zeros can go on for so long beside a hole
constexpr uint64_t kZerosByChance = 16;  // at either end of a row
constexpr uint64_t kSample = 4 * KiB;

class Shard {
public:
    Shard(Environment& environment, SharedFile file) : environment_(environment), file_(std::move(file)) {}

    void add(const TensorEntry& tensor) {
        if (tensor.bytes) by_end_[tensor.offset + tensor.bytes] = &tensor;
        if (tensor.bytes && tensor.name.find("_norm.weight") != std::string::npos) norms_[tensor.offset] = &tensor;
    }

    void require_finished() const {
        const std::string& path = file_->path();
        if (file_->facts().has_writer)
            throw Error(path +
                        " is open for writing in another program: let its download finish, or close that program");
        for (const File::Hole& hole : file_->holes()) {
            if (hole.end - hole.start < kSmallestHole || is_whole_rows(hole)) continue;
            throw Error(format("%s is incomplete: nothing has been written to the %s from byte %" PRIu64 ". %s",
                               path.c_str(), format_size(hole.end - hole.start).c_str(), hole.start, kAdvice));
        }
        // Not every filesystem tells of holes, and a copy fills them in.
        if (!norms_.empty() && ends_in_zeros(*by_end_.rbegin()->second) && ends_in_zeros(*norms_.rbegin()->second))
            throw Error(path + " is incomplete: its end is all zeros. " + kAdvice);
    }

private:
    static constexpr const char* kAdvice = "Let its download finish, or download it again";

    std::string read(uint64_t start, uint64_t end) const { return read_bytes(environment_, file_, start, end - start); }

    bool ends_in_zeros(const TensorEntry& tensor) const {
        const uint64_t end = tensor.offset + tensor.bytes;
        return read(end - std::min(kSample, tensor.bytes), end).find_first_not_of('\0') == std::string::npos;
    }

    // A model's own zeros are unused tokens or dead neurons, and never a norm. A download breaks off anywhere.
    bool is_whole_rows(const File::Hole& hole) const {
        const uint64_t from = minus(hole.start, kLargestBlock);
        const size_t last = read(from, hole.start).find_last_not_of('\0');
        const size_t next = read(hole.end, std::min(file_->size(), hole.end + kLargestBlock)).find_first_not_of('\0');
        const auto norm = norms_.lower_bound(from + (last + 1));
        if (norm != norms_.end() &&
            norm->first + norm->second->bytes <= hole.end + (next == std::string::npos ? 0 : next))
            return false;
        return (last == std::string::npos || place_in_row(from + last).after < kZerosByChance) &&
               (next == std::string::npos || place_in_row(hole.end + next).before < kZerosByChance);
    }

    struct Place {
        uint64_t before = 0, after = 0;  // bytes of the same row
    };
    Place place_in_row(uint64_t at) const {
        const auto found = by_end_.upper_bound(at);
        if (found == by_end_.end() || found->second->offset > at) return {};
        const TensorEntry& tensor = *found->second;
        const uint64_t row = std::max<uint64_t>(1, tensor.bytes / tensor.shape[1] / tensor.shape[2]);
        return {(at - tensor.offset) % row, row - 1 - (at - tensor.offset) % row};
    }

    Environment& environment_;
    const SharedFile file_;
    std::map<uint64_t, const TensorEntry*> by_end_, norms_;
};

}  // namespace

void require_finished(Environment& environment, const Shards& shards, const std::vector<TensorEntry>& tensors) {
    std::vector<Shard> each;
    for (const SharedFile& file : shards) each.emplace_back(environment, file);
    for (const TensorEntry& tensor : tensors) each[tensor.shard].add(tensor);
    for (const Shard& shard : each) shard.require_finished();
}

}  // namespace moe
