#include "engine/io/piece_reader.h"

namespace moe {

PieceReader::PieceReader(Environment& environment, SharedFile file, uint64_t longest, std::shared_ptr<Pages> memory)
    : file_{std::move(file)}, memory_(std::move(memory)) {
    const uint64_t room = block_span(longest, file_[0]->alignment());
    if (!memory_ || memory_->size() < room) memory_ = std::make_shared<Pages>(room);
    Reader::Options options;
    options.engine = Engine::Threads;
    options.depth = int(std::min<uint64_t>(4, 1 + room / MiB));
    options.chunk_bytes = round_up(MiB, file_[0]->alignment());
    options.memory = {memory_};
    reader_ = Reader::open(environment, file_, std::move(options), uncounted_, [](const std::string&) {});
    read_.blocks = memory_->data();
}

void PieceReader::start(uint64_t offset, uint64_t bytes) {
    read_.aim(file_, 0, offset, bytes);
    reader_->want(read_, {});
    reader_->kick();
}

std::string_view PieceReader::finish(const Impatience& impatient) {
    reader_->require(read_, impatient);
    return {reinterpret_cast<const char*>(read_.data()), read_.bytes};
}

}  // namespace moe
