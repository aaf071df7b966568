// An embedding table that stays on the drive. A graph's lookups in it become reads.
#pragma once

#include "engine/io/row_reader.h"
#include "engine/stream/streamer.h"
#include "ggml-cpp.h"

namespace moe {

class StreamedTable {
public:
    // `tensor` has no data.
    StreamedTable(ggml_tensor* tensor, TensorEntry entry);
    // Not for a dry load. Lookups then run within that streamer's batches, and fail them.
    void connect(Environment& environment, Streamer& streamer, Log log);

    void replace_lookups(ggml_cgraph* graph);
    // Starts reading the rows of a graph whose inputs are set.
    void read_ahead(ggml_cgraph* graph);
    void forget_rows() { rows_->forget(); }
    uint64_t bytes_per_kept_row() const { return tensor_->nb[1] + RowReader::kRowOverhead; }

private:
    static void look_up(ggml_tensor* result, int thread, int threads, void* table);

    ggml_tensor* const tensor_;
    const TensorEntry entry_;
    const ggml_backend_buffer_ptr empty_buffer_;
    Streamer* streamer_ = nullptr;
    std::unique_ptr<RowReader> rows_;
};

}  // namespace moe
