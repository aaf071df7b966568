#include "bind/ggml/pass/kept_input.h"

namespace moe {
namespace {

Banded shape_of(const ggml_tensor* input) {
    const bool may_be_mask = input->type == GGML_TYPE_F16 || input->type == GGML_TYPE_F32;
    const size_t rows = may_be_mask && !ggml_is_empty(input) ? ggml_nrows(input) : 1;
    return {static_cast<const uint8_t*>(input->data), ggml_nbytes(input) / rows, rows};
}

}  // namespace

KeptInput::KeptInput(const ggml_tensor* input) : shape_(shape_of(input)) {}

void KeptInput::save(const ggml_tensor* input, Keep& keep) {
    shape_.pack(static_cast<const uint8_t*>(input->data), packed_ = keep.take(bytes()));
}

void KeptInput::restore(ggml_tensor* tensor, Keep& keep) const {
    if (!is_banded()) return keep.set(tensor, packed_);
    if (ggml_backend_buffer_is_host(tensor->buffer)) return shape_.unpack(packed_, static_cast<uint8_t*>(tensor->data));
    if (ggml_backend_t backend = keep.backend_of(tensor); backend && fill_in(backend, tensor, keep)) return;
    std::vector<uint8_t> whole(ggml_nbytes(tensor));
    shape_.unpack(packed_, whole.data());
    ggml_backend_tensor_set(tensor, whole.data(), 0, whole.size());
}

bool KeptInput::fill_in(ggml_backend_t backend, ggml_tensor* tensor, Keep& keep) const {
    ggml_backend_buffer_t scratch = keep.scratch(backend, bytes());
    if (!scratch) return false;
    const size_t most = 4 * (shape_.bands.size() + 1), element = ggml_type_size(tensor->type);
    const ggml_context_ptr owner(
        ggml_init({most * ggml_tensor_overhead() + ggml_graph_overhead_custom(most, false), nullptr, true}));
    ggml_context* const context = owner.get();
    ggml_cgraph* const graph = ggml_new_graph_custom(context, most, false);
    const auto placed = [](ggml_tensor* made, ggml_backend_buffer_t buffer, void* start, size_t offset = 0) {
        made->buffer = buffer;
        made->data = static_cast<uint8_t*>(start) + offset;
        return made;
    };
    const auto packed = [&](size_t offset, size_t width, size_t rows) {
        return placed(ggml_new_tensor_2d(context, tensor->type, width / element, rows), scratch,
                      ggml_backend_buffer_get_base(scratch), offset);
    };

    ggml_tensor* const whole =
        ggml_repeat_4d(context, packed(0, shape_.row_bytes, 1), tensor->ne[0], shape_.rows, 1, 1);
    ggml_build_forward_expand(graph, placed(whole, tensor->buffer, tensor->data));
    size_t offset = shape_.row_bytes;
    for (const Banded::Band& band : shape_.bands) {
        ggml_tensor* const view =
            ggml_view_2d(context, whole, band.width / element, shape_.rows, whole->nb[1], band.start);
        ggml_tensor* const copy = ggml_cpy(context, packed(offset, band.width, shape_.rows), view);
        view->buffer = copy->buffer = tensor->buffer;
        ggml_build_forward_expand(graph, copy);
        offset += band.width * shape_.rows;
    }
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (!ggml_backend_supports_op(backend, ggml_graph_node(graph, i))) return false;
    }
    keep.set(packed(0, bytes(), 1), packed_);
    ggml_backend_synchronize(backend);
    return ggml_backend_graph_compute(backend, graph) == GGML_STATUS_SUCCESS;
}

}  // namespace moe
