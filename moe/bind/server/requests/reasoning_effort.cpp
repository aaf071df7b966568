#include <algorithm>
#include <array>

#include "bind/server/json_fields.h"
#include "bind/server/memo.h"
#include "bind/server/request_hooks.h"

namespace moe {
namespace {

constexpr const char* kEffort = "reasoning_effort";
constexpr std::array<std::string_view, 6> kScale = {"minimal", "low", "medium", "high", "xhigh", "max"};
constexpr int kLow = 1, kHigh = 3;

bool has(const Json& levels, int rank) {
    if (rank < 0 || rank >= int(kScale.size())) return false;
    return std::any_of(levels.begin(), levels.end(), [&](const Json& level) { return level == kScale[rank]; });
}

std::string nearest(const std::string& asked, const Json& capabilities) {
    const Json &honoured = list(capabilities, "reasoning_effort_levels"),
               &refused = list(capabilities, "reasoning_effort_rejected");
    const int rank = std::find(kScale.begin(), kScale.end(), asked) - kScale.begin();
    if (rank == int(kScale.size()) || has(honoured, rank)) return asked;
    // A level that a template passes over may be its default, which is nearer than any that it names. That is
    // unlikely at the ends of the scale.
    const auto may_stand_in = [&](int other) {
        if (has(refused, rank)) return other >= 0 && other < int(kScale.size()) && !has(refused, other);
        return has(honoured, other) && ((rank > kHigh && other >= kHigh) || (rank < kLow && other == kLow));
    };
    for (int distance = 1; distance < int(kScale.size()); ++distance) {
        for (const int other : {rank + distance, rank - distance}) {
            if (!may_stand_in(other)) continue;
            const std::string level(kScale[other]);
            warn_once("the template has no reasoning effort '" + asked + "', so '" + level + "' is used");
            return level;
        }
    }
    return asked;
}

}  // namespace

void fit_reasoning_effort(Json& request, common_chat_templates_inputs& inputs, const Json& capabilities) {
    if (!text(request, kEffort).empty()) {
        request[kEffort] = nearest(text(request, kEffort), capabilities);
        return;
    }
    // From `chat_template_kwargs`, or the server's flags.
    const auto variable = inputs.chat_template_kwargs.find(kEffort);
    if (variable == inputs.chat_template_kwargs.end()) return;
    const Json asked = Json::parse_no_throw(variable->second);
    if (!asked.is_string()) return;
    variable->second = Json(nearest(asked, capabilities)).dump();
    // Only in the request's own field does upstream know how to turn reasoning off for a template that is strict.
    if (asked == "none" && !list(capabilities, "reasoning_effort_rejected").empty()) request[kEffort] = asked;
}

}  // namespace moe
