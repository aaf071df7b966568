// The experts that were in slots, saved so that the next start need not find them again by missing.
#pragma once

#include "engine/cache/policy/policy.h"
#include "engine/io/reader.h"

namespace moe {

struct HotExpert {
    int layer, expert;
    float heat;
};
using HotSet = std::vector<HotExpert>;  // hottest first

// In the user's cache folder, one for each model path. Empty if there is no such folder.
std::string hot_set_path(Environment& environment, const Index& index);

std::string encode_hot_set(const Index& index, const HotSet& experts);
// Throws an Error that says whether the text is stale, foreign or damaged.
HotSet decode_hot_set(const Index& index, std::string_view text);

// Empty if there is none. Throws as decode_hot_set does.
HotSet load_hot_set(Environment& environment, const Index& index, const std::string& path, const Impatience& impatient);

}  // namespace moe
