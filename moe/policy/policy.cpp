#include "policy/policy.h"

namespace moe {

const std::vector<PolicyKind>& policy_kinds() {
    static const std::vector<PolicyKind> kinds = {
        {"lru", true, false, make_lru},
        {"lfu", true, false, make_lfu},
        {"slru", true, false, make_slru},
        {"g-lru", false, false, make_lru},
        {"g-lfu", false, false, make_aging_lfu},
        {"arc", false, false, make_arc},
        {"lru2", false, false, make_lru2},
        {"w-tinylfu", false, false, make_tinylfu},
        {"forecast", false, false, make_forecast},
        {"default", false, false, make_forecast},
        {"opt", false, true, make_belady},
    };
    return kinds;
}

const PolicyKind* find_policy(std::string_view name) {
    for (const PolicyKind& kind : policy_kinds()) {
        if (kind.name == name) return &kind;
    }
    return nullptr;
}

}  // namespace moe
