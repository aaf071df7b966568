#include "bind/ggml/twins.h"

#include <algorithm>
#include <cinttypes>

namespace moe {
namespace {

constexpr int64_t kUsualColumns = 4608, kUsualRows = 768;
#define TYPE(name) GGML_TYPE_##name,
constexpr ggml_type kTwinTypes[] = {GGML_TWIN_TYPES(TYPE)};
#undef TYPE

}  // namespace

bool has_twin_types(const Layer& layer) {
    return std::all_of(layer.parts.begin(), layer.parts.end(), [](const Part& part) {
        return std::count(std::begin(kTwinTypes), std::end(kTwinTypes), part.tensor.type) > 0;
    });
}

size_t Twins::compare(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows) {
    Comparison wanted{ggml_backend_dev_name(device), ggml_type_name(type), columns, rows};
    const auto subject = [](const Comparison& c) { return std::tie(c.device, c.type, c.columns, c.rows); };
    for (size_t i = 0; i < comparisons_.size(); ++i) {
        if (subject(comparisons_[i]) == subject(wanted)) return i;
    }
    const ggml_twin_comparison found = twin_of(device)(device, type, columns, rows);
    wanted.results = found.results;
    wanted.differing = found.differing;
    wanted.tokens = found.tokens;
    comparisons_.push_back(wanted);
    orders_.push_back(found.order);
    return comparisons_.size() - 1;
}

Twins::OfLayer Twins::admit(ggml_backend_dev_t device, const Layer& layer, const Log& log) {
    if (!twin_of(device)) return {};
    OfLayer twins{INT32_MAX};
    for (size_t part = 0; part < layer.parts.size(); ++part) {
        const TensorEntry& tensor = layer.parts[part].tensor;
        const size_t before = comparisons_.size(),
                     index = compare(device, ggml_type(tensor.type), tensor.shape[0], tensor.shape[1]);
        const Comparison& found = comparisons_[index];
        twins.tokens = std::min(twins.tokens, found.tokens);
        twins.orders[part] = orders_[index];
        const auto is_like = [&](const Comparison& c) {
            return c.tokens == 0 && c.type == found.type && c.device == found.device;
        };
        if (found.tokens > 0 || std::any_of(comparisons_.begin(), comparisons_.begin() + before, is_like)) continue;
        const std::string cause = found.results ? format("%" PRId64 " of %" PRId64 " results differ on the CPU",
                                                         found.differing, found.results)
                                                : "the CPU has no kernel that could be compared with its own";
        log(format("%s gets its %s experts over the bus, which is slower: %s", found.device.c_str(), found.type.c_str(),
                   cause.c_str()));
    }
    return twins;
}

void Twins::compare_all(ggml_backend_dev_t device) {
    for (int type = 0; twin_of(device) && type < GGML_TYPE_COUNT; ++type) {
        if (ggml_is_quantized(ggml_type(type))) compare(device, ggml_type(type), kUsualColumns, kUsualRows);
    }
    for (size_t i = comparisons_.size(); i-- > 0;) {
        if (comparisons_[i].results > 0) continue;
        comparisons_.erase(comparisons_.begin() + i);
        orders_.erase(orders_.begin() + i);
    }
}

}  // namespace moe
