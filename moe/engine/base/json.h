// JSON, through the library that upstream uses.
#pragma once

#include <nlohmann/json.hpp>

#include "engine/base/stats.h"

namespace moe {

using Json = nlohmann::ordered_json;

// Bytes that are not UTF-8 become U+FFFD.
inline std::string text_of(const Json& json) {
    return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Comparison, device, type, columns, rows, results, differing, tokens)

inline void to_json(Json& json, const Report& report) {
    json = {{"device", report.device},         {"slots", report.slots},         {"slot_bytes", report.slot_bytes},
            {"lent_bytes", report.lent_bytes}, {"ram_slots", report.ram_slots}, {"ram_resident", report.ram_resident},
            {"direct_io", report.direct_io},   {"engine", report.engine},       {"policy", report.policy}};
    json["held_experts"] = report.held_experts;
    json["idle_bytes"] = report.idle_bytes;
    for (const Figure& figure : report.counters)
        json[figure.name] = figure.is_time() ? Json(figure.value) : Json(uint64_t(figure.value));
    json["cpu_twin"] = report.comparisons;
}

}  // namespace moe
