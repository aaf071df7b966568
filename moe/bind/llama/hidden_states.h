// The hidden states that a context keeps of its last batch for a draft.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "llama-context.h"

namespace moe {

// One for each token, in RAM or on a device.
struct Rows {
    size_t row_bytes;
    float* in_ram;
    ggml_tensor* on_device;

    std::vector<uint8_t> get(int first, int count) const {
        std::vector<uint8_t> bytes(count * row_bytes);
        if (on_device) ggml_backend_tensor_get(on_device, bytes.data(), first * row_bytes, bytes.size());
        if (in_ram) std::copy_n(reinterpret_cast<uint8_t*>(in_ram) + first * row_bytes, bytes.size(), bytes.data());
        return bytes;
    }
    void set(int first, const std::vector<uint8_t>& bytes) const {
        if (on_device) ggml_backend_tensor_set(on_device, bytes.data(), first * row_bytes, bytes.size());
        if (in_ram) std::copy(bytes.begin(), bytes.end(), reinterpret_cast<uint8_t*>(in_ram) + first * row_bytes);
    }
};

inline std::vector<Rows> rows_on_devices(llama_context& context) {
    std::vector<Rows> all;
    for (ggml_tensor* tensor : {context.get_h_nextn_dev(), context.get_layer_inp_dev()}) {
        if (tensor) all.push_back({tensor->nb[1], nullptr, tensor});
    }
    return all;
}

// Until the result goes, which puts that many of the first ones back.
inline std::shared_ptr<void> save_rows(const std::vector<Rows>& all, int count) {
    std::vector<std::pair<Rows, std::vector<uint8_t>>> saved;
    for (const Rows& rows : all) saved.emplace_back(rows, rows.get(0, count));
    return {nullptr, [saved = std::move(saved)](void*) {
                for (const auto& [rows, bytes] : saved) rows.set(0, bytes);
            }};
}

}  // namespace moe
