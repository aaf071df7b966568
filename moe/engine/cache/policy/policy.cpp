#include "engine/cache/policy/policy.h"

namespace moe {

std::unique_ptr<Policy> make_policy(const PolicyKind& kind, const Shape& shape, const std::vector<Visit>* future) {
    switch (kind.algorithm) {
        case PolicyKind::Lru:
            return make_lru(shape);
        case PolicyKind::Lfu:
            return make_lfu(shape);
        case PolicyKind::Slru:
            return make_slru(shape);
        case PolicyKind::AgingLfu:
            return make_aging_lfu(shape);
        case PolicyKind::Arc:
            return make_arc(shape);
        case PolicyKind::Lru2:
            return make_lru2(shape);
        case PolicyKind::TinyLfu:
            return make_tinylfu(shape);
        case PolicyKind::Belady:
            return make_belady(shape, *future);
        case PolicyKind::Forecast:
            break;
    }
    return make_forecast(shape);
}

}  // namespace moe
