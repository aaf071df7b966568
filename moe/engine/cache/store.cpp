#include "engine/cache/store.h"

#include <utility>

#include "engine/base/conventions.h"

namespace moe {
namespace {

constexpr uint64_t kStep = 16 * MiB;

}  // namespace

HostStore::HostStore(const Index& index, const Bank& bank)
    : slot_bytes_(bank.slot_bytes),
      pages_(std::make_shared<Pages>(bank.slots * bank.slot_bytes)),
      backed_(pages_->size()) {
    const auto& parts = index.layers[bank.layers[0]].parts;
    for (size_t i = 0; i < parts.size(); ++i) {
        part_offsets_[i + 1] = part_offsets_[i] + block_span(parts[i].bytes, index.alignment());
    }
}

bool HostStore::prepare_some() {
    const std::lock_guard lock(mutex_);
    if (has_holes_ || populated_ >= backed_) return false;
    const uint64_t step = std::min(kStep, backed_ - populated_);
    pages_->populate(populated_, step);
    if (had_holes_) pages_->collapse(populated_, step);  // lending split them, which slows the matmuls
    populated_ += step;
    return true;
}

void HostStore::back(int slots) {
    const std::lock_guard lock(mutex_);
    const uint64_t bytes = slots * slot_bytes_;
    if (bytes < backed_) pages_->release(bytes, backed_ - bytes);
    if (bytes > backed_) pages_->restore(backed_, bytes - backed_);
    backed_ = bytes;
    populated_ = std::min(populated_, round_down(bytes, kStep));
}

void HostStore::release(int slot) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(has_holes_, true)) pages_->allow_holes(true);
    pages_->release(slot * slot_bytes_, slot_bytes_);
}

void HostStore::take_back_all() {
    const std::lock_guard lock(mutex_);
    has_holes_ = false;
    had_holes_ = true;
    populated_ = 0;
    pages_->allow_holes(false);
    pages_->lock();
}

Stores make_host_stores(const Index& index, const Layout& layout, uint64_t available, bool lock, const Log& log) {
    uint64_t bytes = 0;
    for (const Bank& bank : layout.banks) bytes += bank.placement.host ? bank.sure_slots() * bank.slot_bytes : 0;
    require_room(layout, bytes, available, "RAM");

    bool locked = true;
    Stores stores(layout.banks.size());
    for (size_t i = 0; i < stores.size(); ++i) {
        if (!layout.banks[i].placement.host) continue;
        stores[i].host = std::make_shared<HostStore>(index, layout.banks[i]);
        if (lock) locked &= stores[i].host->pages()->lock();
        stores[i].host->back(layout.banks[i].sure_slots());
    }
    if (!locked) log(kConventions.slots_not_locked);
    return stores;
}

}  // namespace moe
