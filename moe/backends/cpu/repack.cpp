#include "backends/cpu/repack.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace moe {
namespace {

constexpr int64_t kRowsAtOnce = 64;  // a multiple of every layout's group of rows, and small enough to stay in cache

}  // namespace

ggml_backend_buffer_ptr make_repack_buffer() {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
    for (auto* type = extra_types ? extra_types(cpu) : nullptr; type && *type; ++type) {
        if (strcmp(ggml_backend_buft_name(*type), "CPU_REPACK") != 0) continue;
        ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(*type, 256));
        if (buffer) ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
        return buffer;
    }
    return nullptr;
}

bool use_repacked_kernel(ggml_tensor* placeholder, ggml_backend_buffer_t buffer) {
    const ggml_context_ptr scratch(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
    ggml_context* c = scratch.get();
    ggml_tensor moved = *placeholder;
    moved.buffer = buffer;
    const ggml_tensor* matmul = ggml_mul_mat_id(c, &moved, ggml_new_tensor_3d(c, GGML_TYPE_F32, moved.ne[0], 1, 1),
                                                ggml_new_tensor_2d(c, GGML_TYPE_I32, 1, 1));
    if (!ggml_backend_dev_supports_op(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), matmul)) return false;
    placeholder->buffer = buffer;
    ggml_backend_buffer_init_tensor(buffer, placeholder);
    return true;
}

// A group of rows keeps its place and size, so a copy of a few groups is all the scratch that it takes.
void repack_part(const ggml_tensor& placeholder, uint8_t* data) {
    thread_local std::vector<uint8_t> original;
    ggml_tensor rows = placeholder;
    for (int64_t first = 0; first < placeholder.ne[1]; first += kRowsAtOnce) {
        rows.ne[1] = std::min(kRowsAtOnce, placeholder.ne[1] - first);
        rows.ne[2] = 1;
        rows.nb[2] = rows.nb[3] = rows.ne[1] * rows.nb[1];
        uint8_t* start = data + first * rows.nb[1];
        rows.data = start;
        original.assign(start, start + rows.nb[2]);
        ggml_backend_tensor_set(&rows, original.data(), 0, original.size());
    }
}

}  // namespace moe
