// One file of the prompt store. The files of a folder form a tree, in which a conversation is a path from the root.
#pragma once

#include <memory>
#include <optional>

#include "engine/base/text.h"

namespace moe {

// A token's id, or a hash of an image and the place within it: the top bits are 10 for its first token, and 11 for its
// others.
using Marks = std::vector<uint64_t>;

inline bool continues_image(const Marks& marks, size_t place) {
    return place < marks.size() && marks[place] >> 62 == 3;
}

struct PromptFile {
    enum class Kind : uint32_t {
        Cells,       // of the tokens from `first` on
        Head,        // what else the sequence had after `first` tokens
        Checkpoint,  // the same, as upstream takes it
    };

    std::string folder;
    uint64_t parent = 0, id = 0;  // 0 is the root
    Kind kind = Kind::Cells;
    int32_t first = 0;  // the tokens before it, the last of them in its parent
    Marks marks = {};
    int32_t first_position = 0, last_position = 0;  // that a head or a checkpoint covers
    int64_t written_ns = 0;
    uint64_t payload_bytes = 0, payload_checksum = 0;

    std::string path() const;
    int end() const { return first + int(marks.size()); }
    // With the folder, the parent and the id alone. Nothing if the name is not one of ours.
    static std::optional<PromptFile> named(const std::string& folder, const std::string& name);

    uint64_t header_bytes() const;
    uint64_t bytes() const { return header_bytes() + payload_bytes; }
    std::string header() const;

    // Both throw Damaged or NewerFormat, and whatever `start` does.

    // Fills in the rest, for a file of that size. `start` gives that many of its first bytes, if it has them.
    void read_header(uint64_t size, const std::function<std::string_view(uint64_t bytes)>& start);
    // Of the whole file, which must be the one that this describes.
    std::string_view payload_in(std::string_view content) const;
};
using SharedPromptFile = std::shared_ptr<const PromptFile>;

// Its bytes were read, and are wrong. No other error is a reason to remove a file.
struct Damaged : Error {
    Damaged() : Error("it is damaged") {}
};

// A file that a later release wrote. It is left where it is.
struct NewerFormat : Error {
    using Error::Error;
};

uint64_t checksum(std::string_view bytes);

}  // namespace moe
