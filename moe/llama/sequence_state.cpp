// Compiled with -fno-access-control, as memory_mark.cpp is.
#include "include/server_calls.h"
#include "llama-context.h"
#include "llama-kv-cache-dsa-iswa.h"
#include "llama-kv-cache-dsa.h"
#include "llama-kv-cache-iswa.h"
#include "llama-kv-cache-msa.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-hybrid-iswa.h"
#include "llama-memory-hybrid.h"
#include "llama-memory-recurrent.h"
#include "llama/exactly.h"
#include "llama/state_pieces.h"

namespace moe {
namespace {

struct Cell {
    uint32_t index;
    llama_pos position;
    llama_kv_cell_ext more;
};
using Cells = std::vector<Cell>;

// In the order of their positions.
Cells cells_of(const llama_kv_cache& cache, llama_seq_id sequence, llama_pos first, llama_pos end) {
    const llama_kv_cells& cells = cache.v_cells[cache.seq_to_stream[sequence]];
    const auto& all = cells.seq_pos_get(sequence);
    Cells found;
    for (auto cell = all.lower_bound({first, 0}); cell != all.end() && cell->first < end; ++cell)
        found.push_back({cell->second, cell->first, cells.ext_get(cell->second)});
    return found;
}

void write(const llama_kv_cache& cache, llama_seq_id sequence, const Cells& cells, PieceWriter& out) {
    const uint32_t count = uint32_t(cells.size());
    out.write(&count, sizeof count);
    if (cells.empty()) return;
    out.write(cells.data(), count * sizeof(Cell));
    llama_kv_cache::cell_ranges_t ranges{cache.seq_to_stream[sequence], {}};
    for (const Cell& cell : cells) {
        if (ranges.data.empty() || ranges.data.back().second != cell.index) ranges.data.push_back({cell.index, 0});
        ranges.data.back().second = cell.index + 1;
    }
    cache.state_write_data(out, ranges);
}

// A window is a ring, and attention sums in the order of the cells, so its cells go back to where they were.
void read(llama_kv_cache& cache, llama_seq_id sequence, bool in_place, PieceSource& in) {
    const uint32_t stream = cache.seq_to_stream[sequence];
    llama_kv_cells& cells = cache.v_cells[stream];
    uint32_t count = 0;
    in.read(&count, sizeof count);
    if (count > cells.size() - cells.get_used()) throw Error("the context has no room for it");
    if (count == 0) return;
    Cells wanted(count);
    in.read(wanted.data(), count * sizeof(Cell));
    for (const Cell& cell : wanted) in_place = in_place && cell.index < cells.size() && cells.is_empty(cell.index);

    llama_kv_cache::slot_info places{stream, stream, {llama_seq_id(stream)}, {{}}};
    uint32_t index = 0;
    for (const Cell& cell : wanted) {
        if (in_place) index = cell.index;
        while (!cells.is_empty(index)) index = (index + 1) % cells.size();
        cells.pos_set(index, cell.position);
        cells.ext_set(index, cell.more);
        cells.seq_add(index, sequence);
        places.idxs[0].push_back(index);
    }
    cache.v_heads[stream] = index + 1;
    if (!cache.state_read_data(in, stream, count, places)) throw Error("it has another shape than this model's state");
}

}  // namespace

struct SequenceState::Parts {
    void add(llama_memory_i* memory);

    llama_context& context;
    const llama_seq_id sequence;
    const bool whole_window;
    std::vector<llama_kv_cache*> appended = {}, windows = {};
    llama_memory_recurrent* recurrent = nullptr;
    llama_memory_hybrid_idx* indexed = nullptr;
    bool divisible = true;
};

void SequenceState::Parts::add(llama_memory_i* memory) {
    const auto both = [this](const auto& first, const auto& second) {
        add(first.get());
        add(second.get());
    };
    if (!memory) return;
    if (auto* cache = exactly<llama_kv_cache>(memory)) {
        if (!cache->other)
            (cache->swa_type == LLAMA_SWA_TYPE_NONE || whole_window ? appended : windows).push_back(cache);
    } else if (auto* state = exactly<llama_memory_recurrent>(memory)) {
        recurrent = state;
    } else if (auto* windowed = exactly<llama_kv_cache_iswa>(memory)) {
        both(windowed->kv_base, windowed->kv_swa);
    } else if (auto* sparse = exactly<llama_kv_cache_dsa>(memory)) {
        both(sparse->kv_mla, sparse->kv_lid);
    } else if (auto* sparse_windowed = exactly<llama_kv_cache_dsa_iswa>(memory)) {
        both(sparse_windowed->kv_dsa, sparse_windowed->kv_swa);
    } else if (auto* blocks = exactly<llama_kv_cache_msa>(memory)) {
        both(blocks->kv_base, blocks->kv_idx);
    } else if (auto* hybrid = exactly<llama_memory_hybrid>(memory)) {
        both(hybrid->mem_attn, hybrid->mem_recr);
    } else if (auto* hybrid_windowed = exactly<llama_memory_hybrid_iswa>(memory)) {
        both(hybrid_windowed->mem_attn, hybrid_windowed->mem_recr);
    } else if ((indexed = exactly<llama_memory_hybrid_idx>(memory))) {
        both(indexed->mem_attn, indexed->mem_recr);
        add(indexed->mem_idx.get());
    } else {
        divisible = false;
    }
}

SequenceState::SequenceState(llama_context& context, llama_seq_id sequence, bool whole_window)
    : parts_(new Parts{context, sequence, whole_window}) {
    context.synchronize();
    context.memory_update(false);  // a copy between sequences may be pending
    parts_->add(context.get_memory());
}

SequenceState::~SequenceState() = default;

bool SequenceState::divisible() const {
    return parts_->divisible;
}

bool SequenceState::has_head() const {
    return !parts_->divisible || parts_->recurrent || !parts_->windows.empty();
}

size_t SequenceState::write_cells(llama_pos first, llama_pos end, std::string& bytes) const {
    PieceWriter out;
    size_t fewest = SIZE_MAX;
    if (!parts_->divisible) parts_->context.get_memory()->state_write(out, parts_->sequence, 0);
    for (const llama_kv_cache* cache : parts_->appended) {
        const Cells cells = cells_of(*cache, parts_->sequence, first, end);
        fewest = std::min(fewest, cells.size());
        write(*cache, parts_->sequence, cells, out);
    }
    out.append_to(bytes);
    return fewest;
}

void SequenceState::read_cells(std::string_view bytes, llama_pos end) {
    PieceSource in(bytes);
    if (!parts_->divisible) parts_->context.get_memory()->state_read(in, parts_->sequence, 0);
    for (llama_kv_cache* cache : parts_->appended) {
        read(*cache, parts_->sequence, false, in);
        cache->seq_rm(parts_->sequence, end, -1);
    }
    in.finish();
    if (parts_->indexed) parts_->indexed->mem_idx_stale_set(parts_->sequence, 0);
}

void SequenceState::write_head(std::string& bytes) const {
    PieceWriter out;
    for (const llama_kv_cache* cache : parts_->windows)
        write(*cache, parts_->sequence, cells_of(*cache, parts_->sequence, 0, INT32_MAX), out);
    if (parts_->recurrent) parts_->recurrent->state_write(out, parts_->sequence, 0);
    out.append_to(bytes);
}

void SequenceState::read_head(std::string_view bytes) {
    PieceSource in(bytes);
    for (llama_kv_cache* cache : parts_->windows) read(*cache, parts_->sequence, true, in);
    if (parts_->recurrent) parts_->recurrent->state_read(in, parts_->sequence, 0);
    in.finish();
}

}  // namespace moe
