// How the system's users write things, and what it calls them. Each folder of platform/ defines this.
#pragma once

namespace moe {

struct Conventions {
    char between_paths;
    const char* home_variable;
    const char* direct_reads;
    const char* slots_not_locked;
};
extern const Conventions kConventions;

}  // namespace moe
