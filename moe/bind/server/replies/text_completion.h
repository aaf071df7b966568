// What /v1/completions has that upstream's own route lacks: a suffix, an echo, and its own form of log-probabilities.
#pragma once

#include "json.h"

namespace moe {

class TextCompletion {
public:
    explicit TextCompletion(const common_json& request);

    // Takes a whole answer for one choice, or an event of a stream.
    void translate(common_json& result);

private:
    std::vector<std::string> echoes_;   // by prompt
    size_t choices_ = 1;                // of each prompt
    std::map<size_t, size_t> offsets_;  // by choice, in characters
};

}  // namespace moe
