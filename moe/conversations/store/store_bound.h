// Keeps the prompt store within its size, by removing the files with the oldest times. Other servers may share it.
#pragma once

#include "conversations/store/prompt_file.h"
#include "engine/os/environment.h"

namespace moe {

class StoreBound {
public:
    StoreBound(Environment& environment, std::string root, uint64_t bound)
        : environment_(environment), root_(std::move(root)), bound_(bound) {}

    // The most that one conversation may take without pushing its own start out.
    static uint64_t most_for_one(uint64_t bound) { return bound - bound / 32; }
    // Where a file is written. It is removed if it is found there after an hour.
    static std::string temporary_path(const PromptFile& file);

    // For a file that will have that time. False if only newer ones could make way. Throws an Error.
    bool make_room(uint64_t bytes, uint64_t time_ns);

private:
    struct Found {
        uint64_t time_ns, bytes;
        std::string folder, name;
    };

    std::vector<Found> count();

    Environment& environment_;
    const std::string root_;
    const uint64_t bound_;
    uint64_t stored_bytes_ = 0, counted_at_ = 0;
};

}  // namespace moe
