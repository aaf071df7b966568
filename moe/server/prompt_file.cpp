#include "server/prompt_file.h"

#include <cinttypes>
#include <cstring>
#include <fstream>

#define XXH_INLINE_ALL
#include "xxhash.h"

namespace moe {
namespace {

constexpr char kMagic[8] = {'p', 'y', 'm', 'o', 'e', 'P', 'S', '\n'};
constexpr uint32_t kVersion = 1;
constexpr uint32_t kMostMarks = 1 << 24;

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
    bytes.append(reinterpret_cast<const char*>(marks.data()), marks.size() * sizeof(uint64_t));
    const uint64_t sum = checksum(folder.substr(folder.rfind('/')) + bytes);
    memcpy(&bytes[offsetof(Header, checksum)], &sum, sizeof sum);
    return bytes;
}

void PromptFile::read_header() {
    std::ifstream file(path(), std::ios::binary);
    if (!file) throw Error(describe_errno(errno));
    Header fields{};
    file.read(reinterpret_cast<char*>(&fields), sizeof fields);
    if (!file || memcmp(fields.magic, kMagic, sizeof kMagic)) throw Error("it is damaged");
    if (fields.version > kVersion) throw NewerFormat(format("it has version %u of the format", fields.version));
    marks.resize(std::min(fields.marks, kMostMarks));
    file.read(reinterpret_cast<char*>(marks.data()), marks.size() * sizeof(uint64_t));
    kind = fields.kind;
    first = fields.first;
    first_position = fields.first_position;
    last_position = fields.last_position;
    written_ns = fields.written_ns;
    payload_bytes = fields.payload_bytes;
    payload_checksum = fields.payload_checksum;
    if (!file || memcmp(header().data(), &fields, sizeof fields) ||
        uint64_t(file.seekg(0, file.end).tellg()) != bytes())
        throw Error("it is damaged");
}

void PromptFile::check(std::string_view payload) const {
    if (checksum(payload) != payload_checksum) throw Error("it is damaged");
}

}  // namespace moe
