#include "bind/ggml/devices.h"

#include <algorithm>

#include "backends/cpu/sparse_memory.h"
#include "backends/cpu/traits.h"
#include "ggml-cpp.h"

namespace moe {
namespace {

void* exported(ggml_backend_dev_t device, const char* name) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(device);
    return backend ? ggml_backend_reg_get_proc_address(backend, name) : nullptr;
}

ggml_backend_dev_t cpu() {
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
}

bool can_multiply(ggml_backend_dev_t device, ggml_type type, int64_t columns, int64_t rows, int64_t experts) {
    const ggml_context_ptr scratch(ggml_init({8 * ggml_tensor_overhead(), nullptr, true}));
    ggml_context* c = scratch.get();
    return ggml_backend_dev_supports_op(device, ggml_mul_mat_id(c, ggml_new_tensor_3d(c, type, columns, rows, experts),
                                                                ggml_new_tensor_3d(c, GGML_TYPE_F32, columns, 1, 512),
                                                                ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, 512)));
}

bool can_multiply(ggml_backend_dev_t device, const Layer& layer) {
    return std::all_of(layer.parts.begin(), layer.parts.end(), [&](const Part& part) {
        return can_multiply(device, ggml_type(part.tensor.type), part.tensor.shape[0], part.tensor.shape[1], 1);
    });
}

Placement placement_on(ggml_backend_dev_t device, int position, double share) {
    if (is_cpu(device)) return {position, true, share};
    const ggml_device_traits traits = traits_of(device);
    // A driver may take less than its back end does.
    int64_t mib = std::min<uint64_t>(traits.max_tensor_bytes / MiB, INT32_MAX);
    while (mib > 1 && !can_multiply(device, GGML_TYPE_F16, 512, 1024, mib)) mib = (mib + 1) / 2;
    return {position, false, share, mib * MiB, traits.max_tensor_weights, traits.binding_alignment};
}

ggml_backend_dev_t find_device(const DeviceChoice& choice, const std::string& name) {
    std::string choices = "cpu";
    if (name == "cpu") return cpu();
    for (ggml_backend_dev_t gpu : choice.gpus) {
        if (lower(ggml_backend_dev_name(gpu)) == name) return gpu;
        choices += std::string(", ") + ggml_backend_dev_name(gpu);
    }
    throw Error(format("ONEBIT_MOE_DEVICE='%s' is not a device that this model runs on: use %s", name.c_str(),
                       choices.c_str()));
}

void require_support(ggml_backend_dev_t device) {
    if (is_cpu(device) || copy_calls(device)) return;
    throw Error(
        format("%s cannot stream experts: use another device, or --split-mode layer, or set ONEBIT_MOE_DEVICE=cpu",
               ggml_backend_dev_name(device)));
}

}  // namespace

bool is_cpu(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
}

ggml_device_traits traits_of(ggml_backend_dev_t device) {
    if (is_cpu(device)) return cpu_traits(device);
    const auto own = reinterpret_cast<ggml_backend_device_traits_t>(exported(device, GGML_BACKEND_DEVICE_TRAITS));
    return own ? own(device) : ggml_usual_device_traits(device);
}

ggml_backend_hold_t hold_of(ggml_backend_dev_t device) {
    return reinterpret_cast<ggml_backend_hold_t>(exported(device, GGML_BACKEND_HOLD));
}

const ggml_sparse_calls* sparse_calls(ggml_backend_dev_t device) {
    if (is_cpu(device)) return &kCpuSparseCalls;
    const auto* calls = static_cast<ggml_sparse_calls*>(exported(device, GGML_BACKEND_SPARSE_CALLS));
    return calls && calls->piece_bytes(device) ? calls : nullptr;
}

ggml_backend_compare_twin_t twin_of(ggml_backend_dev_t device) {
    return reinterpret_cast<ggml_backend_compare_twin_t>(exported(device, GGML_BACKEND_COMPARE_TWIN));
}

const ggml_copy_calls* copy_calls(ggml_backend_dev_t device) {
    return static_cast<ggml_copy_calls*>(exported(device, GGML_BACKEND_COPY_CALLS));
}

bool copy_by_kernel(ggml_backend_t backend, void* to, const void* from, size_t row_bytes, size_t rows,
                    size_t from_stride) {
    const auto copy = reinterpret_cast<ggml_backend_kernel_copy_t>(
        exported(ggml_backend_get_device(backend), GGML_BACKEND_KERNEL_COPY));
    return copy && copy(backend, to, from, row_bytes, rows, from_stride);
}

std::vector<Placement> place_layers(const Index& index, const DeviceChoice& choice, const std::string& name,
                                    std::vector<ggml_backend_dev_t>& devices) {
    std::vector<Placement> placements, by_device;
    for (const Layer& layer : index.layers) {
        ggml_backend_dev_t device = name.empty() ? choice.usual(layer.block) : find_device(choice, name);
        require_support(device);
        if (!is_cpu(device) && !can_multiply(device, layer)) {
            if (!name.empty())
                throw Error(format("ONEBIT_MOE_DEVICE: %s has no kernel for layer %d's experts: unset it, or use cpu",
                                   ggml_backend_dev_name(device), layer.block));
            device = cpu();  // as upstream does for resident weights
        }
        const size_t position = std::find(devices.begin(), devices.end(), device) - devices.begin();
        if (position == devices.size()) {
            devices.push_back(device);
            by_device.push_back(
                placement_on(device, int(position), choice.shares.count(device) ? choice.shares.at(device) : 0));
            by_device.back().idle_share = choice.idle_shares.count(device) ? choice.idle_shares.at(device) : 0;
        }
        placements.push_back(by_device[position]);
    }
    return placements;
}

}  // namespace moe
