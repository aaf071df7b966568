#include "engine/io/mirror_writer.h"

#include "engine/base/paths.h"
#include "engine/io/mirror_file.h"
#include "engine/io/piece_reader.h"

namespace moe {
namespace {

constexpr uint64_t kSyncBytes = 256 * MiB;  // the most that the page cache holds of it

// One shard's mirror file.
struct Packing {
    SharedFile shard;
    std::vector<Extent> extents;
    std::string header;

    uint64_t size() const { return extents.back().at + extents.back().end - extents.back().start; }
};

std::vector<Packing> pack(const Index& index, double share) {
    std::vector<Packing> packings;
    for (size_t i = 0; i < index.shards.size(); ++i) {
        Packing packing{index.shards[i], expert_extents(index, int(i), share), ""};
        packing.header = pack_mirror(*packing.shard, packing.extents);
        if (!packing.extents.empty()) packings.push_back(std::move(packing));
    }
    return packings;
}

uint64_t size_of(const std::vector<Packing>& packings) {
    uint64_t bytes = 0;
    for (const Packing& packing : packings) bytes += packing.size();
    return bytes;
}

double largest_share(const Index& index, uint64_t most_bytes) {
    constexpr double kSmallest = 0.01;
    if (size_of(pack(index, 1)) <= most_bytes) return 1;
    if (const uint64_t least = size_of(pack(index, kSmallest)); least > most_bytes)
        throw Error("a mirror of this model needs at least " + format_size(least));
    double fits = kSmallest;
    for (double step = 0.5; step > 1e-4; step /= 2) {
        if (fits + step < 1 && size_of(pack(index, fits + step)) <= most_bytes) fits += step;
    }
    return fits;
}

class Writer {
public:
    using Reached = std::function<void(uint64_t)>;

    Writer(Environment& environment, const Packing& packing, const Reached& progress)
        : environment_(environment), packing_(packing), progress_(progress) {}

    // Returns the bytes that were already there.
    uint64_t write(const std::string& path) {
        const std::string draft = path + ".part";
        const bool done = usable_bytes(path) == packing_.size() && intact(path);
        environment_.remove(done ? draft : path);  // the drive may have room for only one
        if (done) return packing_.size();
        uint64_t kept = usable_bytes(draft);
        copy(draft, kept);
        if (kept == 0 || !intact(draft)) {
            if (std::exchange(kept, 0)) copy(draft, 0);
            check(draft);
        }
        environment_.rename(draft, path);
        return kept;
    }

private:
    uint64_t usable_bytes(const std::string& path) {
        if (!environment_.exists(path)) return 0;
        const SharedFile file = environment_.open(path);
        const std::string& header = packing_.header;
        const bool ours = file->size() >= header.size() && read_bytes(environment_, file, 0, header.size()) == header;
        return ours && file->size() <= packing_.size() ? file->size() : 0;
    }

    void copy(const std::string& path, uint64_t written) {
        const auto output = environment_.create(path, written);
        if (written == 0) output->append(packing_.header);
        PieceReader source(environment_, packing_.shard);
        uint64_t synced = written = std::max(written, packing_.header.size());
        for (const Extent& extent : packing_.extents) {
            for (uint64_t from; (from = extent.start + written - extent.at) < extent.end;) {
                source.start(from, std::min(PieceReader::kPieceBytes, extent.end - from));
                const std::string_view piece = source.finish();
                output->append(piece);
                progress_(written += piece.size());
                if (written < synced + kSyncBytes) continue;
                output->sync();
                synced = written;
            }
        }
        output->sync();
    }

    void check(const std::string& path) {
        uint64_t done = packing_.size() + packing_.header.size();
        compare(environment_, packing_.shard, {environment_.open(path), packing_.extents},
                [&](uint64_t bytes) { progress_(done += bytes); });
    }

    bool intact(const std::string& path) try {
        check(path);
        return true;
    } catch (const Error&) {
        return false;
    }

    Environment& environment_;
    const Packing& packing_;
    const Reached& progress_;
};

}  // namespace

WrittenMirror write_mirror(Environment& environment, const Index& index, const std::string& folder, uint64_t most_bytes,
                           const MirrorProgress& progress) {
    if (index.layers.empty()) throw Error(index.shards[0]->path() + " has no routed experts to mirror");
    WrittenMirror written;
    const std::vector<Packing> packings = pack(index, largest_share(index, most_bytes));
    const uint64_t all = 2 * size_of(packings);
    for (const Packing& packing : packings) {
        const std::string path = namesake_in(folder, packing.shard->path()) + std::string(kMirrorEnding);
        const Writer::Reached overall = [&](uint64_t done) { progress(2 * written.bytes + done, all); };
        written.resumed_bytes += Writer(environment, packing, overall).write(path);
        written.bytes += packing.size();
        written.files.push_back(path);
        written.share += double(packing.size() - packing.header.size()) / index.total_bytes();
    }
    written.share = written.share > 1 - 1e-9 ? 1 : written.share;
    return written;
}

}  // namespace moe
