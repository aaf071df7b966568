#include "bind/llama/aside/shared_ring.h"

#include <algorithm>
#include <utility>

#include "bind/llama/cell_data.h"

namespace moe {

SharedRing::SharedRing(llama_kv_cache_context& batch, const std::set<llama_seq_id>& hosts)
    : cache_(*batch.kv), only_hosts_(cache_.get_size()) {
    for (const llama_kv_cache::slot_info& taken : batch.sinfos) {
        for (const uint32_t cell : taken.idxs[0]) only_hosts_[cell] = true;
    }
    for (const llama_seq_id host : hosts) {
        for (const auto& [position, cell] : cache_.v_cells[0].seq_pos_get(host)) only_hosts_[cell] = true;
    }
}

void SharedRing::to_guests() {
    exchange();
    cache_.moe_taking = [this](const llama_kv_cache::slot_info& taken) {
        std::vector<uint32_t> contested;
        for (const uint32_t cell : taken.idxs[0]) {
            if (only_hosts_[cell]) contested.push_back(cell);
            only_hosts_[cell] = false;
        }
        if (!contested.empty()) waiting_.push_back(get(std::move(contested)));
    };
}

void SharedRing::to_hosts() {
    cache_.moe_taking = nullptr;
    exchange();
}

void SharedRing::exchange() {
    if (waiting_.empty()) return;
    std::vector<uint32_t> cells;
    for (const Content& each : waiting_) cells.insert(cells.end(), each.cells.begin(), each.cells.end());
    Content present = get(std::move(cells));
    for (const Content& each : std::exchange(waiting_, {})) set(each);
    waiting_.push_back(std::move(present));
}

SharedRing::Content SharedRing::get(std::vector<uint32_t> cells) const {
    std::sort(cells.begin(), cells.end());
    PieceWriter out;
    write_cell_data(cache_, 0, cells, out);
    Content content{std::move(cells), {}};
    out.append_to(content.bytes);
    return content;
}

void SharedRing::set(const Content& content) {
    PieceSource in(content.bytes);
    read_cell_data(cache_, 0, content.cells, in);
    in.finish();
}

}  // namespace moe
