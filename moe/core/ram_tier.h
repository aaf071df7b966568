// RAM between one GPU bank and the drive. An expert is in the bank or here, never in both: it comes
// down when it loses its slot and leaves when it gets one. The one that came down first is dropped first.
#pragma once

#include "core/store.h"
#include "policy/key_list.h"

namespace moe {

class RamTier {
public:
    RamTier(Store& store, const Layer& like, uint64_t bytes, KeyLinks& links, std::vector<uint8_t*>& places);

    bool holds(Key key) const { return places_[key] != nullptr; }
    // Notes that an expert is to move into a slot. From here on it cannot be dropped.
    void raise(Key key, int slot);
    // Starts saving an expert that has lost its slot. Without `may_drop`, only into free room.
    void lower(Key key, int slot, bool may_drop);
    // Finishes the moves, downwards first. Only then may anything else write to those slots.
    void exchange();

private:
    Store& store_;
    const Layer& like_;
    KeyList by_age_;
    std::vector<uint8_t*>& places_;  // by key, shared by all tiers
    std::vector<uint8_t*> free_;
    std::vector<std::pair<uint8_t*, int>> rising_;
    bool lowering_ = false;
};

}  // namespace moe
