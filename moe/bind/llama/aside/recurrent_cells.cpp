#include "bind/llama/aside/recurrent_cells.h"

#include <algorithm>

#include "llama-memory-recurrent.h"

namespace moe {
namespace {

using Cell = llama_memory_recurrent::mem_cell;

// With `both_ways` it exchanges them.
void copy_state(llama_memory_recurrent& memory, int from, int to, bool both_ways) {
    for (const auto* layers : {&memory.r_l, &memory.s_l, &memory.p_l}) {
        for (ggml_tensor* tensor : *layers) {
            if (!tensor) continue;
            const size_t bytes = tensor->nb[1];
            std::vector<uint8_t> there(bytes), back(bytes);
            for (int64_t snapshot = 0; snapshot < tensor->ne[1]; snapshot += memory.size) {
                ggml_backend_tensor_get(tensor, there.data(), (snapshot + from) * bytes, bytes);
                if (both_ways) ggml_backend_tensor_get(tensor, back.data(), (snapshot + to) * bytes, bytes);
                ggml_backend_tensor_set(tensor, there.data(), (snapshot + to) * bytes, bytes);
                if (both_ways) ggml_backend_tensor_set(tensor, back.data(), (snapshot + from) * bytes, bytes);
            }
        }
    }
}

// There are as many cells as sequences, so one is free for each that lacks its own.
void give_own_cell(llama_memory_recurrent& memory, llama_seq_id sequence) {
    int32_t& tail = memory.cells[sequence].tail;
    if (tail >= 0 && memory.cells[tail].seq_id.size() == 1) return;
    const auto free =
        std::find_if(memory.cells.begin(), memory.cells.end(), [](auto& cell) { return cell.is_empty(); });
    const int place = int(free - memory.cells.begin());
    free->pos = free->src = -1;
    if (tail >= 0) {
        Cell& shared = memory.cells[tail];
        copy_state(memory, tail, place, false);
        shared.seq_id.erase(sequence);
        free->pos = shared.pos;
        free->src = place;
        free->rs_max = shared.rs_max;
    }
    free->seq_id = {sequence};
    tail = place;
    ++memory.used;
}

void exchange_cells(llama_memory_recurrent& memory, int a, int b) {
    Cell &first = memory.cells[a], &second = memory.cells[b];
    if (first.src >= 0 || second.src >= 0) copy_state(memory, a, b, true);
    std::swap(first, second);
    std::swap(first.tail, second.tail);  // which is the sequence's of that number, not the cell's
    for (Cell& cell : memory.cells) {
        for (int32_t* place : {&cell.tail, &cell.src}) *place = *place == a ? b : *place == b ? a : *place;
    }
}

}  // namespace

void set_apart(llama_memory_recurrent& memory, const std::set<llama_seq_id>& hosts) {
    int next = int(memory.size - hosts.size());
    for (const llama_seq_id host : hosts) {
        give_own_cell(memory, host);
        next = std::min(next, memory.cells[host].tail);
    }
    for (const llama_seq_id host : hosts) {
        if (memory.cells[host].tail != next) exchange_cells(memory, memory.cells[host].tail, next);
        ++next;
    }
}

}  // namespace moe
