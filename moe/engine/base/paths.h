// Paths are UTF-8 text, or on Linux any bytes. This takes them apart by the system's rules, and touches no file.
#pragma once

#include <filesystem>
#include <string>

namespace moe {

// What a file of that name would be called in this folder.
inline std::string namesake_in(const std::string& folder, const std::string& file) {
    const bool needs_slash = std::filesystem::u8path(folder).has_filename();
    return folder + (needs_slash ? "/" : "") + std::filesystem::u8path(file).filename().u8string();
}

inline std::string with_forward_slashes(const std::string& path) {
    return std::filesystem::u8path(path).generic_u8string();
}

}  // namespace moe
