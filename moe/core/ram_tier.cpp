#include "core/ram_tier.h"

#include <utility>

namespace moe {

RamTier::RamTier(Store& store, const Layer& like, uint64_t bytes, KeyLinks& links, std::vector<uint8_t*>& places)
    : store_(store), like_(like), by_age_(links), places_(places) {
    const uint64_t each = like.expert_bytes(), per_piece = std::max<uint64_t>(1, GiB / each);
    // In pieces, as drivers limit the size of one pinned allocation.
    for (uint64_t left = bytes / each; left > 0; left = minus(left, per_piece)) {
        const uint64_t count = std::min(left, per_piece);
        uint8_t* piece = store.allocate_tier(count * each);
        for (uint64_t i = 0; piece && i < count; ++i) free_.push_back(piece + i * each);
    }
    rising_.reserve(like.experts);
}

void RamTier::raise(Key key, int slot) {
    by_age_.remove(key);
    rising_.emplace_back(std::exchange(places_[key], nullptr), slot);
}

void RamTier::lower(Key key, int slot, bool may_drop) {
    if (free_.empty()) {
        if (!may_drop || by_age_.size() == 0) return;
        if (std::exchange(lowering_, false)) store_.flush();  // the oldest may itself still be on its way down
        const Key oldest = by_age_.oldest();
        by_age_.remove(oldest);
        free_.push_back(std::exchange(places_[oldest], nullptr));
    }
    uint8_t* into = places_[key] = free_.back();
    free_.pop_back();
    by_age_.push(key);
    for (size_t part = 0; part < like_.parts.size(); into += like_.parts[part++].bytes)
        store_.download(slot, int(part), into);
    lowering_ = true;
}

void RamTier::exchange() {
    if (std::exchange(lowering_, false)) store_.flush();
    if (rising_.empty()) return;
    for (auto [from, slot] : rising_) {
        free_.push_back(from);
        for (size_t part = 0; part < like_.parts.size(); from += like_.parts[part++].bytes)
            store_.upload(slot, int(part), from);
    }
    rising_.clear();
    store_.flush();
}

}  // namespace moe
