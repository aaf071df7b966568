// Finds how much of a JSON schema can stay.
#pragma once

#include <functional>

#include "bind/server/json_fields.h"

namespace moe {

struct LooseSchema {
    Json schema;
    std::vector<std::string> losses;  // the paths of what was taken out
};

// What is taken out is added to the description beside it, so that the model still reads it.
LooseSchema loosen(const Json& schema, const std::function<bool(const Json&)>& compiles);

// Offers all of [first, last), and then the halves of whatever `take` refuses, down to single ones.
inline void take_by_halves(size_t first, size_t last, const std::function<bool(size_t, size_t)>& take) {
    if (first == last || take(first, last) || first + 1 == last) return;
    take_by_halves(first, (first + last) / 2, take);
    take_by_halves((first + last) / 2, last, take);
}

}  // namespace moe
