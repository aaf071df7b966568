#include "core/store.h"

namespace moe {

HostStore::HostStore(const Index& index, const Bank& bank) : slot_bytes_(bank.slot_bytes), pages_(bank.slots * bank.slot_bytes) {
    const auto& parts = index.layers[bank.layers[0]].parts;
    for (size_t i = 0; i < parts.size(); ++i) {
        part_offsets_[i + 1] = part_offsets_[i] + host_span(parts[i].bytes, index.alignment());
    }
}

bool HostStore::prepare_some() {
    constexpr uint64_t kStep = 16 * MiB;
    if (populated_ >= pages_.size()) return false;
    pages_.populate(populated_, kStep);
    populated_ += kStep;
    return true;
}

}  // namespace moe
