// Which layers' experts the CPU may compute for their card, from a comparison of its kernels with that very card.
#pragma once

#include <array>

#include "bind/ggml/devices.h"
#include "engine/base/stats.h"

namespace moe {

// Whether the CPU has a kernel for each of its parts. Only a comparison shows whether they give a card's bits.
bool has_twin_types(const Layer& layer);

class Twins {
public:
    struct OfLayer {
        int tokens = 0;
        std::array<int, kMaxParts> orders = {};
    };

    // Each type and shape is compared once, and one that the CPU cannot take gets one line.
    OfLayer admit(ggml_backend_dev_t device, const Layer& layer, const Log& log);
    // Every type that there is a kernel for, at a usual shape.
    void compare_all(ggml_backend_dev_t device);
    const std::vector<Comparison>& comparisons() const { return comparisons_; }

private:
    size_t compare(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows);

    std::vector<Comparison> comparisons_;
    std::vector<int> orders_;
};

}  // namespace moe
