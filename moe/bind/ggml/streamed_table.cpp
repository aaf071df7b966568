#include "bind/ggml/streamed_table.h"

#include <cstring>

#include "bind/ggml/pass/outline.h"
#include "ggml-impl.h"

namespace moe {

// The scheduler runs a lookup where its table's buffer is.
StreamedTable::StreamedTable(ggml_tensor* tensor, TensorEntry entry)
    : tensor_(tensor),
      entry_(std::move(entry)),
      empty_buffer_(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), 0)) {
    ggml_backend_buffer_set_usage(empty_buffer_.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    tensor->buffer = empty_buffer_.get();
}

void StreamedTable::connect(Environment& environment, Streamer& streamer, Log log) {
    streamer_ = &streamer;
    tensor_->data = reinterpret_cast<void*>(64);  // faults, as the experts' does
    rows_ = std::make_unique<RowReader>(environment, streamer.index().shards[entry_.shard], entry_.offset,
                                        tensor_->nb[1], streamer.settings(), streamer.stats(), std::move(log));
}

void StreamedTable::replace_lookups(ggml_cgraph* graph) {
    const ggml_custom_op_params call{look_up, 1, this};
    for (int i = 0; i < graph->n_nodes; ++i) {
        ggml_tensor* node = graph->nodes[i];
        if (node->op != GGML_OP_GET_ROWS || node->src[0] != tensor_) continue;
        GGML_ASSERT(ggml_is_contiguous(node->src[1]) && node->type == GGML_TYPE_F32);
        node->op = GGML_OP_CUSTOM;
        ggml_set_op_params(node, &call, sizeof call);
    }
}

void StreamedTable::read_ahead(ggml_cgraph* graph) {
    for (int i = 0; i < graph->n_nodes; ++i) {
        const ggml_tensor* node = graph->nodes[i];
        if (node->op != GGML_OP_CUSTOM || node->src[0] != tensor_) continue;
        const ggml_tensor* ids = node->src[1];
        const bool known = root_of(ids)->flags & GGML_TENSOR_FLAG_INPUT;
        if (known && ggml_backend_buffer_is_host(ids->buffer))
            rows_->want(static_cast<const int32_t*>(ids->data), ggml_nelements(ids));
    }
}

void StreamedTable::look_up(ggml_tensor* result, int thread, int, void* table) {
    if (thread != 0) return;
    const StreamedTable& self = *static_cast<StreamedTable*>(table);
    const ggml_to_float_t to_float = ggml_get_type_traits(self.tensor_->type)->to_float;
    const auto convert = [&](size_t position, const uint8_t* row) {
        float* const into = static_cast<float*>(result->data) + position * result->ne[0];
        to_float ? to_float(row, into, result->ne[0]) : void(memcpy(into, row, result->nb[1]));
    };
    const ggml_tensor* ids = result->src[1];
    const bool read = self.streamer_->wait_for([&](const Impatience& impatient) {
        self.rows_->gather(static_cast<const int32_t*>(ids->data), ggml_nelements(ids), impatient, convert);
    });
    if (!read) memset(result->data, 0, ggml_nbytes(result));
}

}  // namespace moe
