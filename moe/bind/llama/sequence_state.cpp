#include "bind/llama/calls.h"
#include "bind/llama/cell_data.h"
#include "bind/llama/memory_parts.h"
#include "llama-context.h"
#include "llama-kv-cache-dsv4.h"
#include "llama-kv-cache.h"
#include "llama-memory-hybrid-idx.h"
#include "llama-memory-recurrent.h"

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
    std::vector<uint32_t> places;
    for (const Cell& cell : cells) places.push_back(cell.index);
    write_cell_data(cache, cache.seq_to_stream[sequence], places, out);
}

// What the next batch could overwrite as well. A sequence loses all its positions up to one that is overwritten.
void drop_masked(llama_kv_cache& cache, const llama_kv_cells& cells) {
    for (llama_seq_id other = 0; other < llama_seq_id(cache.n_seq_max); ++other) {
        llama_pos end = 0;
        for (const auto& [position, index] : cells.seq_pos_get(other)) {
            if (!llama_hparams::is_masked_swa(cache.n_swa, cache.swa_type, position, cells.seq_pos_max(other) + 1))
                break;
            end = position + 1;
        }
        if (end) cache.seq_rm(other, 0, end);
    }
}

// A window is a ring, and attention sums in the order of the cells, so its cells go back to where they were.
void read(llama_kv_cache& cache, llama_seq_id sequence, bool in_place, PieceSource& in) {
    const uint32_t stream = cache.seq_to_stream[sequence];
    llama_kv_cells& cells = cache.v_cells[stream];
    uint32_t count = 0;
    in.read(&count, sizeof count);
    if (in_place && count > cells.size() - cells.get_used()) drop_masked(cache, cells);
    if (count > cells.size() - cells.get_used()) throw Error("the context has no room for it");
    if (count == 0) return;
    Cells wanted(count);
    in.read(wanted.data(), count * sizeof(Cell));
    for (const Cell& cell : wanted) in_place = in_place && cell.index < cells.size() && cells.is_empty(cell.index);

    std::vector<uint32_t> places;
    uint32_t index = 0;
    for (const Cell& cell : wanted) {
        if (in_place) index = cell.index;
        while (!cells.is_empty(index)) index = (index + 1) % cells.size();
        cells.pos_set(index, cell.position);
        cells.ext_set(index, cell.more);
        cells.seq_add(index, sequence);
        places.push_back(index);
    }
    cache.v_heads[stream] = index + 1;
    read_cell_data(cache, stream, places, in);
}

}  // namespace

struct SequenceState::Parts : MemoryParts {
    // In a ring that sequences share, only this much is sure to fit again beside the others.
    llama_pos start_of(const llama_kv_cache& window) const {
        if (window.n_stream > 1 || window.n_seq_max == 1) return 0;
        return std::max<llama_pos>(0, window.seq_pos_max(sequence) + 1 - window.n_swa - context.n_ubatch());
    }
    void require_workers() const {
        if (const std::string loss = lost_worker(context.get_model()); !loss.empty()) throw Error(loss);
    }

    llama_context& context;
    const llama_seq_id sequence;
};

SequenceState::SequenceState(llama_context& context, llama_seq_id sequence, bool whole_window)
    : parts_(new Parts{{context.get_memory(), whole_window}, context, sequence}) {
    context.synchronize();
    context.memory_update(false);  // a copy between sequences may be pending
}

SequenceState::~SequenceState() = default;

bool SequenceState::divisible() const {
    return parts_->divisible();
}

bool SequenceState::has_head() const {
    return !parts_->divisible() || parts_->recurrent || !parts_->windows.empty();
}

llama_pos SequenceState::first_in_head() const {
    llama_pos first = parts_->context.get_memory()->seq_pos_min(parts_->sequence);
    for (const llama_kv_cache* cache : parts_->windows) first = std::max(first, parts_->start_of(*cache));
    return first;
}

int SequenceState::room() const {
    const auto cells_of = [&](const llama_kv_cache* cache) -> auto& {
        return cache->v_cells[cache->seq_to_stream[parts_->sequence]];
    };
    int room = parts_->known ? INT32_MAX : 0;
    std::vector<llama_kv_cache*> appended = parts_->appended;
    if (parts_->compressing) appended.push_back(parts_->compressing->get_raw()->get_base());
    for (const llama_kv_cache* cache : appended)
        room = std::min<int>(room, cells_of(cache).size() - cells_of(cache).get_used());
    // A window's ring is sized for each sequence's window and a micro-batch. A cell is free once it has left every
    // window.
    for (const llama_kv_cache* cache : parts_->windows) {
        const llama_kv_cells& cells = cells_of(cache);
        uint32_t taken = cache->n_swa + parts_->context.n_ubatch();
        for (uint32_t i = 0; i < cells.size(); ++i) {
            bool in_a_window = false;
            for (llama_seq_id other = 0; !cells.is_empty(i) && other < llama_seq_id(cache->n_seq_max); ++other) {
                in_a_window |= other != parts_->sequence && cells.seq_has(i, other) &&
                               !llama_hparams::is_masked_swa(cache->n_swa, cache->swa_type, cells.pos_get(i),
                                                             cells.seq_pos_max(other) + 1);
            }
            taken += in_a_window;
        }
        if (taken > cells.size()) room = std::min<int>(room, cells.size() - cells.get_used());
    }
    return room;
}

size_t SequenceState::write_cells(llama_pos first, llama_pos end, std::string& bytes) const {
    PieceWriter out;
    size_t fewest = SIZE_MAX;
    if (!parts_->divisible()) parts_->context.get_memory()->state_write(out, parts_->sequence, 0);
    for (const llama_kv_cache* cache : parts_->appended) {
        const Cells cells = cells_of(*cache, parts_->sequence, first, end);
        fewest = std::min(fewest, cells.size());
        write(*cache, parts_->sequence, cells, out);
    }
    out.append_to(bytes);
    parts_->require_workers();
    return fewest;
}

void SequenceState::read_cells(std::string_view bytes, llama_pos end) {
    PieceSource in(bytes);
    if (!parts_->divisible()) parts_->context.get_memory()->state_read(in, parts_->sequence, 0);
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
        write(*cache, parts_->sequence, cells_of(*cache, parts_->sequence, parts_->start_of(*cache), INT32_MAX), out);
    if (parts_->recurrent) parts_->recurrent->state_write(out, parts_->sequence, 0);
    out.append_to(bytes);
    parts_->require_workers();
}

void SequenceState::read_head(std::string_view bytes) {
    PieceSource in(bytes);
    for (llama_kv_cache* cache : parts_->windows) read(*cache, parts_->sequence, true, in);
    if (parts_->recurrent) parts_->recurrent->state_read(in, parts_->sequence, 0);
    in.finish();
}

}  // namespace moe
