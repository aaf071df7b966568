// The keys and values of chosen cells, in upstream's serialisation. For files that may reach private members.
#pragma once

#include "bind/llama/state_pieces.h"
#include "llama-kv-cache.h"

namespace moe {

inline void write_cell_data(const llama_kv_cache& cache, uint32_t stream, const std::vector<uint32_t>& cells,
                            PieceWriter& out) {
    llama_kv_cache::cell_ranges_t ranges{stream, {}};
    for (const uint32_t cell : cells) {
        if (ranges.data.empty() || ranges.data.back().second != cell) ranges.data.push_back({cell, 0});
        ranges.data.back().second = cell + 1;
    }
    cache.state_write_data(out, ranges);
}

inline void read_cell_data(llama_kv_cache& cache, uint32_t stream, const std::vector<uint32_t>& cells,
                           PieceSource& in) {
    const llama_kv_cache::slot_info places{stream, stream, {llama_seq_id(stream)}, {cells}};
    if (cache.moe_taking) cache.moe_taking(places);
    if (!cache.state_read_data(in, stream, uint32_t(cells.size()), places))
        throw Error("it has another shape than this model's state");
}

}  // namespace moe
