// What every test file uses.
#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "engine/base/settings.h"

namespace moe::test {

class Folder {
public:
    Folder() { REQUIRE(std::filesystem::create_directory(std::filesystem::u8path(path_))); }
    ~Folder() {
        std::error_code held;  // on Windows, by a reader that was given up
        std::filesystem::remove_all(std::filesystem::u8path(path_), held);
    }

    const std::string& path() const { return path_; }
    void write(const std::string& name, const std::string& content) const {
        const std::filesystem::path file = std::filesystem::u8path(path_ + "/" + name);
        std::filesystem::create_directories(file.parent_path());
        std::ofstream(file, std::ios::binary) << content;
    }

private:
    const std::string path_ =
        std::filesystem::absolute(std::filesystem::temp_directory_path() / "moe test").u8string() +
        format(" \xC3\xA9 %08x", std::random_device()());
};

inline Settings settings_of(std::vector<std::string> assignments) {
    std::vector<const char*> list = {"ONEBIT_MOE_WARM=0", "ONEBIT_MOE_CHUNK_KB=4"};
    for (std::string& each : assignments) list.push_back(each.insert(0, "ONEBIT_MOE_").c_str());
    list.push_back(nullptr);
    return parse_settings(variables_from(list.data()));
}

inline int variable(const char* name, int otherwise) {
    return getenv(name) ? atoi(getenv(name)) : otherwise;
}

// MOE_TEST_ROUNDS multiplies the seeded tests' length.
inline int rounds(int usual) {
    return usual * variable("MOE_TEST_ROUNDS", 1);
}

inline bool contains(const std::string& text, const char* piece) {
    return text.find(piece) != std::string::npos;
}

template <class Action>
std::string error_of(Action action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    return "";
}

}  // namespace moe::test
