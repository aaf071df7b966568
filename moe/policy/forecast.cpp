#include "policy/policy.h"
namespace moe { std::unique_ptr<Policy> make_forecast(const Shape& shape, const std::vector<Visit>* f) { return make_lru(shape, f); } }
