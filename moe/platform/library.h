// For ggml, whose back ends lie beside it even when the program, such as Python, does not.
#pragma once

#include <filesystem>

namespace moe {

// That of the library which this is linked into.
std::filesystem::path library_folder();

}  // namespace moe
