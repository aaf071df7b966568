// The format, version 1:
//
//   pymoe-mirror 1
//   shard <its size>
//   extents <their count>
//   <start> <end> <at>      one line each, in order
//
// Zeros follow, up to the first extent's bytes.
#include "engine/io/mirror_file.h"

#include <charconv>

#include "engine/io/piece_reader.h"

namespace moe {
namespace {

constexpr std::string_view kName = "pymoe-mirror ";
constexpr uint64_t kVersion = 1;
constexpr uint64_t kLongestLine = 48;  // three numbers of 15 digits
constexpr uint64_t kFirstLines = 3;

bool overdue(uint64_t waited) {
    return waited > 10 * kSecond;  // time for a sleeping drive to wake
}

class Fields {
public:
    Fields(std::string text, const File& file) : text_(std::move(text)), rest_(text_), file_(file) {}

    uint64_t number(std::string_view label = "") {
        uint64_t value = 0;
        require(rest_.substr(0, label.size()) == label);
        const char* const last = rest_.data() + rest_.size();
        const auto [end, error] = std::from_chars(rest_.data() + label.size(), last, value);
        require(error == std::errc() && end != last && (*end == ' ' || *end == '\n'));
        rest_.remove_prefix(end + 1 - rest_.data());
        return value;
    }

    void require(bool sound) const {
        if (!sound) throw Error(file_.path() + " is damaged or cut short: run pymoe mirror again");
    }

private:
    const std::string text_;
    std::string_view rest_;
    const File& file_;
};

}  // namespace

std::vector<Extent> expert_extents(const Index& index, int shard, double share) {
    const File& file = *index.shards[shard];
    std::vector<const Part*> parts;
    for (const Layer& layer : index.layers) {
        for (const Part& part : layer.parts) {
            if (part.tensor.shard == shard) parts.push_back(&part);
        }
    }
    std::sort(parts.begin(), parts.end(), [](auto a, auto b) { return a->tensor.offset < b->tensor.offset; });

    std::vector<Extent> extents;
    for (const Part* part : parts) {
        const auto tail = uint64_t(share * part->bytes);
        for (int after = 1; tail > 0 && after <= part->tensor.shape[2]; ++after) {
            const uint64_t start = round_down(part->offset(after) - tail, file.alignment());
            if (extents.empty() || extents.back().end < start) extents.push_back({start, start, start});
            extents.back().end = std::min(file.size(), round_up(part->offset(after), file.alignment()));
        }
    }
    return extents;
}

std::string pack_mirror(const File& shard, std::vector<Extent>& extents) {
    const uint64_t room = round_up((kFirstLines + extents.size()) * kLongestLine, shard.alignment());
    std::string header = std::string(kName) + format("%" PRIu64 "\nshard %" PRIu64 "\nextents %zu\n", kVersion,
                                                     shard.size(), extents.size());
    uint64_t at = room;
    for (Extent& extent : extents) {
        extent.at = std::exchange(at, at + extent.end - extent.start);
        header += format("%" PRIu64 " %" PRIu64 " %" PRIu64 "\n", extent.start, extent.end, extent.at);
    }
    header.resize(room);
    return header;
}

std::optional<std::vector<Extent>> read_mirror_header(Environment& environment, const SharedFile& file,
                                                      const File& shard) {
    const auto read_lines = [&](uint64_t lines) {
        return read_bytes(environment, file, 0, std::min(file->size(), lines * kLongestLine), overdue);
    };
    const auto read_count = [&](Fields& fields) {
        if (fields.number(kName) != kVersion) throw Error(file->path() + " is from a later pymoe: upgrade to use it");
        if (fields.number("shard ") != shard.size()) throw Error(file->path() + " was made from another model");
        const uint64_t count = fields.number("extents ");
        fields.require(count <= uint64_t(kMaxExperts) * kMaxParts);
        return count;
    };
    const std::string start = read_lines(kFirstLines);
    if (start.compare(0, kName.size(), kName) != 0) return {};
    Fields first(start, *file), all(read_lines(kFirstLines + read_count(first)), *file);

    std::vector<Extent> extents;
    for (uint64_t left = read_count(all), previous_end = 0; left > 0; --left) {
        const Extent& e = extents.emplace_back(Extent{all.number(), all.number(), all.number()});
        all.require(std::exchange(previous_end, e.end) <= e.start && e.start < e.end && e.end <= shard.size() &&
                    e.end - e.start <= minus(file->size(), e.at));
        all.require((e.start | e.at | (e.end == shard.size() ? 0 : e.end)) % shard.alignment() == 0);
    }
    return extents;
}

void compare(Environment& environment, const SharedFile& shard, const Copy& copy, const Progress& progress) {
    PieceReader original(environment, shard), copied(environment, copy.file);
    for (const Extent& extent : copy.extents) {
        for (uint64_t from = extent.start; from < extent.end; from += PieceReader::kPieceBytes) {
            const uint64_t bytes = std::min(PieceReader::kPieceBytes, extent.end - from);
            original.start(from, bytes);
            copied.start(extent.at + (from - extent.start), bytes);
            if (original.finish() != copied.finish(overdue))
                throw Error(copy.file->path() + " holds other bytes than the model: copy it again");
            if (progress) progress(bytes);
        }
    }
}

}  // namespace moe
