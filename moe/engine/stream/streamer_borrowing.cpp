// Slots in which a pass keeps what is live between its stages.
#include <cmath>

#include "engine/stream/streamer.h"

namespace moe {

std::vector<int> Streamer::borrow_slots(int device, uint64_t bytes) {
    const std::lock_guard held(batch_mutex_);
    std::vector<int> slots(layout_.banks.size());
    double most = 0;
    for (int i = 0; i < int(slots.size()) && !has_borrowed_; ++i) {
        const Bank& bank = layout_.banks[i];
        // The lender may have to replace such a bank's memory at any time.
        const bool may_move = supply_.stores()[i].unified && lender_;
        if (bank.placement.device != device || bank.placement.host || may_move ||
            cache_.has_room_for_all(bank.layers[0]))
            continue;
        // Where layers of one bank follow each other, it holds the next one too.
        const bool holds_two = std::adjacent_find(bank.layers.begin(), bank.layers.end(),
                                                  [](int a, int b) { return a + 1 == b; }) != bank.layers.end();
        const int spare = cache_.lendable(i) - holds_two * index_.experts;
        slots[i] = std::max(0, std::min(spare, bank.sure_slots() - bank.fewest_slots(index_)));
        most += double(slots[i]) * bank.slot_bytes;
    }
    for (int i = 0; i < int(slots.size()); ++i) {
        if (slots[i] == 0) continue;
        slots[i] = int(std::ceil(slots[i] * std::min(1.0, bytes / most)));
        try {
            cache_.withdraw(i, 0, slots[i]);
            has_borrowed_ |= slots[i] > 0;
        } catch (const std::exception&) {  // a stalled drive or a lost device, which the batch will report
            slots[i] = 0;
        }
    }
    return slots;
}

void Streamer::return_slots(const std::vector<int>& borrowed) {
    const std::lock_guard held(batch_mutex_);
    for (int bank = 0; bank < int(borrowed.size()); ++bank) {
        cache_.put_back(bank, 0, borrowed[bank]);
        has_borrowed_ &= borrowed[bank] == 0;
    }
}

}  // namespace moe
