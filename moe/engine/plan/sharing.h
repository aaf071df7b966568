// How models that are loaded together divide the memory. Pure functions, like the rest of the planner.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace moe {

// By the name of each pool's device. A GPU's bytes include the margin that every process leaves there.
using PoolBytes = std::map<std::string, uint64_t>;

// What one model can make use of. Each level is at least the one before.
struct Needs {
    PoolBytes least;  // a short context, and slots for a prompt's pass
    PoolBytes usual;  // an agent's context, and every expert
    PoolBytes most;   // all that it would take by itself
    uint64_t weight_bytes = 0;
    bool sized = false;  // the user has given its slots
};

struct Tenant {
    Needs needs;
    bool expected = false;  // others leave room for it
    bool insists = false;   // it is to be loaded beside others that insist, whatever their sizes
};

struct Share {
    PoolBytes bytes;
    std::vector<std::string> beside;       // the models that it leaves room for
    std::vector<std::string> crowded_out;  // and those that it would, if their least fitted beside its own
};

// A share does not depend on what is loaded, and fits the budget together with those of `beside`.
// At most `together` models run at once.
std::map<std::string, Share> divide_memory(const PoolBytes& budget, const std::map<std::string, Tenant>& tenants,
                                           size_t together);

inline uint64_t bytes_in(const PoolBytes& pools, const std::string& pool) {
    const auto found = pools.find(pool);
    return found == pools.end() ? 0 : found->second;
}

}  // namespace moe
