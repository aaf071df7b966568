// How failures and warnings travel.
#pragma once

#include <functional>
#include <stdexcept>
#include <string>

namespace moe {

// A cause that the user can act on. The message names it and, where there is one, the remedy.
struct Error : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// There is no such file, as opposed to one that cannot be opened just now.
struct Missing : Error {
    using Error::Error;
};

inline void require(bool sound, const char* otherwise) {
    if (!sound) throw Error(otherwise);
}

// Takes one line, from any thread.
using Log = std::function<void(const std::string&)>;

}  // namespace moe
