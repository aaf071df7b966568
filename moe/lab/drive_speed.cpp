#include "lab/drive_speed.h"

#include <random>

#include "engine/io/reader.h"

namespace moe {

DriveSpeed measure_drive(Environment& environment, const SharedFile& file, const Settings& settings, double seconds,
                         const Log& log) {
    const uint64_t size = round_up(std::max(1u, settings.chunk_bytes), file->alignment());
    if (file->size() < size) throw Error(file->path() + " is smaller than one read");
    std::vector<Read> reads(2 * settings.reads_in_flight);  // so that one is queued whenever one lands
    const auto memory = std::make_shared<Pages>(reads.size() * size);
    memory->populate(0, memory->size());
    Stats stats;
    const Shards files = {file};
    Reader::Options options(settings, size, file->alignment());
    options.memory = {memory};
    const Reader::Owner reader = Reader::open(environment, files, options, stats, log);

    const uint64_t start = environment.now_ns();
    std::mt19937_64 random(start);
    for (size_t issued = 0; environment.now_ns() - start < seconds * kSecond; ++issued) {
        Read& read = reads[issued % reads.size()];
        if (issued >= reads.size()) reader->require(read, {});
        read.aim(files, 0, random() % (file->size() / size) * size, size);
        read.blocks = memory->data() + issued % reads.size() * size;
        reader->want(read, {});
        reader->kick();
    }
    const double elapsed = environment.now_ns() - start;
    return {stats.bytes_read / elapsed * kSecond, reader->engine(), file->direct(0, file->size())};
}

}  // namespace moe
