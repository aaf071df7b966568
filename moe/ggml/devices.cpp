#include "ggml/devices.h"

#include <algorithm>
#include <cstring>
#include <fstream>

#include "ggml-cpp.h"

namespace moe {
namespace {

constexpr uint64_t kGttMargin = 2 * GiB;

bool is_integrated(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_IGPU;
}

// Nothing under another driver.
std::optional<uint64_t> amdgpu_free(ggml_backend_dev_t device, const char* pool) {
    ggml_backend_dev_props properties;
    ggml_backend_dev_get_props(device, &properties);
    if (!properties.device_id) return {};
    uint64_t total = 0, used = 0;
    std::ifstream(format("/sys/bus/pci/devices/%s/mem_info_%s_total", properties.device_id, pool)) >> total;
    std::ifstream(format("/sys/bus/pci/devices/%s/mem_info_%s_used", properties.device_id, pool)) >> used;
    return total ? std::optional(minus(total, used)) : std::nullopt;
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

// Asked of the backend itself, whose limits differ by driver. Past 2 GiB some switch to other kernels.
uint64_t largest_bank_tensor(ggml_backend_dev_t device) {
    int mib = 2047;
    while (mib > 1 && !can_multiply(device, GGML_TYPE_F16, 512, 1024, mib)) mib = (mib + 1) / 2;
    return mib * MiB;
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
    throw Error(format("%s cannot stream experts: use Vulkan with --split-mode layer, or set ONEBIT_MOE_DEVICE=cpu",
                       ggml_backend_dev_name(device)));
}

}  // namespace

bool is_cpu(ggml_backend_dev_t device) {
    return ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
}

bool shares_host_memory(ggml_backend_dev_t device) {
    return is_cpu(device) || is_integrated(device) || strstr(ggml_backend_dev_description(device), "llvmpipe");
}

uint64_t free_memory(ggml_backend_dev_t device) {
    size_t free = 0, total = 0;
    ggml_backend_dev_memory(device, &free, &total);
    // Mesa's software driver reports one fixed, small heap and allocates past it.
    return strstr(ggml_backend_dev_description(device), "llvmpipe") ? uint64_t(1) << 50 : free;
}

uint64_t carve_out(ggml_backend_dev_t device) {
    return is_integrated(device) ? amdgpu_free(device, "vram").value_or(0) : 0;
}

// Pinned memory is GTT, which the driver hands out past its end and then loses the device. An APU's slots need it all.
uint64_t pinnable_memory(ggml_backend_dev_t device) {
    const auto gtt = amdgpu_free(device, "gtt");
    return !gtt ? UINT64_MAX : is_integrated(device) ? 0 : minus(*gtt, kGttMargin);
}

bool is_amdgpu(ggml_backend_dev_t device) {
    return amdgpu_free(device, "gtt").has_value();
}

const ggml_copy_calls* copy_calls(ggml_backend_dev_t device) {
    ggml_backend_reg_t backend = ggml_backend_dev_backend_reg(device);
    return static_cast<ggml_copy_calls*>(backend ? ggml_backend_reg_get_proc_address(backend, GGML_BACKEND_COPY_CALLS)
                                                 : nullptr);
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
            by_device.push_back({int(position), is_cpu(device),
                                 is_cpu(device) ? UINT64_MAX : largest_bank_tensor(device),
                                 choice.shares.count(device) ? choice.shares.at(device) : 0});
        }
        placements.push_back(by_device[position]);
    }
    return placements;
}

}  // namespace moe
