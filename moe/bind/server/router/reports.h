// What a router and its children tell each other about memory.
#pragma once

#include "bind/llama/plan/shared_load.h"
#include "json.h"

namespace moe {

inline constexpr const char* kRamPool = "CPU";

inline common_json to_json(const PoolBytes& pools) {
    common_json json = common_json::object();
    for (const auto& [pool, bytes] : pools) json[pool] = bytes;
    return json;
}

inline PoolBytes pools_from(const common_json& json) {
    PoolBytes pools;
    for (const auto& pool : json.items()) pools[pool.key()] = pool.value().get<uint64_t>();
    return pools;
}

// Upstream's own accounting, which knows nothing of slots or RAM, is given no device to count.
inline common_json to_report(const MeasuredLoad& load) {
    const common_json uncounted = {{"n_ctx", 0}, {"devices", common_json::array()}};
    const common_json needs = {{"least", to_json(load.needs.least)},
                               {"usual", to_json(load.needs.usual)},
                               {"most", to_json(load.needs.most)},
                               {"weight_bytes", load.needs.weight_bytes},
                               {"sized", load.needs.sized}};
    return {
        {"result", "measured"}, {"min", uncounted}, {"max", uncounted}, {"room", to_json(load.room)}, {"needs", needs}};
}

inline Needs needs_from(const common_json& needs) {
    return {pools_from(needs.at("least")), pools_from(needs.at("usual")), pools_from(needs.at("most")),
            needs.at("weight_bytes").get<uint64_t>(), needs.at("sized").get<bool>()};
}

}  // namespace moe
