#include "engine/stream/idle_memory.h"

namespace moe {
namespace {

int pool_of(const Bank& bank) {
    return bank.placement.host ? IdleMemory::kRam : bank.placement.device;
}

}  // namespace

IdleMemory::Account::~Account() {
    try {
        set(0);
    } catch (const std::exception& error) {
        memory_.log_(std::string("cannot free the slots in a context's memory: ") + error.what());
    }
}

void IdleMemory::Account::set(int64_t given) {
    if (given == given_) return;
    const std::lock_guard held(memory_.batch_mutex_);
    int64_t& all = memory_.given_[pool_] += given - given_;
    try {
        memory_.fit(pool_);
    } catch (const std::exception& error) {
        if (pool_ != kRam && given < given_) {
            all -= given - given_;
            throw Error(error.what());
        }
        if (!std::exchange(memory_.complained_, true))
            memory_.log_(std::string("cannot resize the slots: ") + error.what());
    }
    given_ = given;
}

IdleMemory::IdleMemory(const Layout& layout, IdleRam ram, Cache& cache, Lender* lender, std::mutex& batch_mutex,
                       Log log)
    : layout_(layout),
      ram_(ram),
      cache_(cache),
      lender_(lender),
      batch_mutex_(batch_mutex),
      log_(std::move(log)),
      slots_(layout.banks.size()) {
    for (int i = 0; i < int(slots_.size()); ++i) {
        const Bank& bank = layout.banks[i];
        if ((slots_[i] = bank.sure_slots()) < bank.slots) cache.withdraw(i, bank.sure_slots(), bank.slots);
    }
    fit(kRam);
}

uint64_t IdleMemory::bytes() const {
    uint64_t sum = ram_.most_in_tier ? minus(ram_.most_in_tier, cache_.lent_of_tier()) : 0;
    for (size_t i = 0; i < slots_.size(); ++i)
        sum += (slots_[i] - layout_.banks[i].sure_slots()) * layout_.banks[i].slot_bytes;
    return sum;
}

// Every bank gets the same share of its idle slots.
void IdleMemory::fit(int pool) {
    if (pool == kRam && ram_.most_in_tier) return lender_->withhold(ram_.withheld_from_tier(given_[pool]));
    double most = 0;
    for (const Bank& bank : layout_.banks) most += pool_of(bank) == pool ? bank.idle_slots * bank.slot_bytes : 0;
    if (most == 0) return;
    const double share = std::min(1.0, (pool == kRam ? ram_ : IdleRam()).left(given_[pool]) / most);
    for (int i = 0; i < int(slots_.size()); ++i) {
        const Bank& bank = layout_.banks[i];
        if (pool_of(bank) == pool) resize(i, bank.sure_slots() + int(share * bank.idle_slots));
    }
}

void IdleMemory::resize(int bank, int slots) {
    const int before = slots_[bank];
    if (slots == before) return;
    const BankStore& store = cache_.supply().stores()[bank];
    if (slots < before) cache_.withdraw(bank, slots, before);
    slots_[bank] = std::min(slots, before);
    store.host ? store.host->back(slots) : store.device->back(slots);
    if (slots > before) cache_.put_back(bank, before, slots_[bank] = slots);
}

}  // namespace moe
