#include "conversations/store/prompt_file.h"

#include <cinttypes>
#include <cstring>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace moe {
namespace {

constexpr char kMagic[8] = {'p', 'y', 'm', 'o', 'e', 'P', 'S', '\n'};
constexpr uint32_t kVersion = 1;
constexpr int32_t kMostTokens = 1 << 24;

// The marks follow, and then the payload.
struct Header {
    char magic[8];
    uint32_t version;
    PromptFile::Kind kind;
    uint64_t parent, id;
    int32_t first;
    uint32_t marks;
    int32_t first_position, last_position;
    int64_t written_ns;
    uint64_t payload_bytes, payload_checksum;
    uint64_t checksum;  // of the folder's name, the fields above and the marks
};

}  // namespace

uint64_t checksum(std::string_view bytes) {
    return XXH3_64bits(bytes.data(), bytes.size());
}

std::string PromptFile::path() const {
    return folder + format("/%016" PRIx64 "-%016" PRIx64, parent, id);
}

std::optional<PromptFile> PromptFile::named(const std::string& folder, const std::string& name) {
    PromptFile file{folder};
    const bool parsed = sscanf(name.c_str(), "%16" SCNx64 "-%16" SCNx64, &file.parent, &file.id) == 2;
    return parsed && file.id && file.path() == folder + "/" + name ? std::optional(file) : std::nullopt;
}

uint64_t PromptFile::header_bytes() const {
    return sizeof(Header) + marks.size() * sizeof(uint64_t);
}

std::string PromptFile::header() const {
    Header fields{{},
                  kVersion,
                  kind,
                  parent,
                  id,
                  first,
                  uint32_t(marks.size()),
                  first_position,
                  last_position,
                  written_ns,
                  payload_bytes,
                  payload_checksum,
                  0};
    memcpy(fields.magic, kMagic, sizeof kMagic);
    std::string bytes(reinterpret_cast<const char*>(&fields), sizeof fields);
    if (!marks.empty()) bytes.append(reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(uint64_t));
    const uint64_t sum = checksum(folder.substr(folder.rfind('/')) + bytes);
    memcpy(&bytes[offsetof(Header, checksum)], &sum, sizeof sum);
    return bytes;
}

void PromptFile::read_header(uint64_t size, const std::function<std::string_view(uint64_t)>& start) {
    Header fields{};
    if (start(sizeof fields).copy(reinterpret_cast<char*>(&fields), sizeof fields) < sizeof fields ||
        memcmp(fields.magic, kMagic, sizeof kMagic))
        throw Damaged();
    if (fields.version > kVersion) throw NewerFormat(format("it has version %u of the format", fields.version));
    const uint64_t marks_end = sizeof fields + uint64_t(fields.marks) * sizeof(uint64_t);
    if (fields.kind > Kind::Checkpoint || (fields.kind == Kind::Cells) != (fields.marks > 0) ||
        fields.marks > kMostTokens || fields.first < 0 || fields.first > kMostTokens || marks_end > size ||
        fields.payload_bytes != size - marks_end)
        throw Damaged();
    const std::string_view whole = start(marks_end);
    if (whole.size() < marks_end) throw Damaged();
    marks.resize(fields.marks);
    whole.copy(reinterpret_cast<char*>(marks.data()), marks_end - sizeof fields, sizeof fields);
    kind = fields.kind;
    first = fields.first;
    first_position = fields.first_position;
    last_position = fields.last_position;
    written_ns = fields.written_ns;
    payload_bytes = fields.payload_bytes;
    payload_checksum = fields.payload_checksum;
    if (memcmp(header().data(), &fields, sizeof fields)) throw Damaged();
}

// One that was described while it was queued had no checksum yet.
std::string_view PromptFile::payload_in(std::string_view content) const {
    PromptFile found{folder, parent, id};
    found.read_header(content.size(), [&](uint64_t) { return content; });
    const std::string_view payload = content.substr(found.header_bytes());
    if (found.kind != kind || found.first != first || found.marks != marks ||
        checksum(payload) != found.payload_checksum)
        throw Damaged();
    return payload;
}

}  // namespace moe
