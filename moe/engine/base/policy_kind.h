// The eviction policies that a setting or a command can name.
#pragma once

#include <string_view>

namespace moe {

struct PolicyKind {
    enum Algorithm { Lru, Lfu, Slru, AgingLfu, Arc, Lru2, TinyLfu, Forecast, Belady };

    const char* name;
    Algorithm algorithm;
    bool per_layer;

    bool needs_future() const { return algorithm == Belady; }
};

inline constexpr PolicyKind kDefaultPolicy = {"default", PolicyKind::Forecast, false};
inline constexpr PolicyKind kPolicyKinds[] = {
    {"lru", PolicyKind::Lru, true},
    {"lfu", PolicyKind::Lfu, true},
    {"slru", PolicyKind::Slru, true},
    {"g-lru", PolicyKind::Lru, false},
    {"g-lfu", PolicyKind::AgingLfu, false},
    {"arc", PolicyKind::Arc, false},
    {"lru2", PolicyKind::Lru2, false},
    {"w-tinylfu", PolicyKind::TinyLfu, false},
    {"forecast", PolicyKind::Forecast, false},
    kDefaultPolicy,
    {"opt", PolicyKind::Belady, false},
};

inline const PolicyKind* find_policy(std::string_view name) {
    for (const PolicyKind& kind : kPolicyKinds) {
        if (kind.name == name) return &kind;
    }
    return nullptr;
}

}  // namespace moe
