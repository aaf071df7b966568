#include "engine/stream/lender.h"

#include <cmath>
#include <numeric>

namespace moe {
namespace {

constexpr uint64_t kStepNs = 50 * kMillisecond, kCalmNs = 5 * kSecond;
constexpr int kStepsAhead = 10;                    // whoever is taking memory will go on doing so
constexpr double kLowMark = 0.6, kHighMark = 0.9;  // of the reserve

uint64_t sum(const std::vector<uint64_t>& values) {
    return std::accumulate(values.begin(), values.end(), uint64_t(0));
}

}  // namespace

Lender::Lender(Environment& environment, const Layout& layout, Cache& cache, std::mutex& batch_mutex, uint64_t reserve,
               Stats& stats, Log log)
    : environment_(environment),
      layout_(layout),
      cache_(cache),
      batch_mutex_(batch_mutex),
      reserve_(reserve),
      stats_(stats),
      log_(std::move(log)),
      withheld_(cache.lent_of_tier()) {
    worker_ = environment.start_worker("moe-lend", [this] { return step(false); });
}

void Lender::between_batches() {
    if (wants_batch_mutex_) step(true);
}

void Lender::withhold(uint64_t bytes) {
    while (stepping_.exchange(true)) environment_.sleep_until(environment_.now_ns() + kMillisecond);
    const auto done = [](std::atomic<bool>* stepping) { *stepping = false; };
    const std::unique_ptr<std::atomic<bool>, decltype(done)> stepped(&stepping_, done);
    if (bytes > std::exchange(withheld_, bytes)) withheld_at_ = environment_.now_ns();
    cache_.lend_tier(minus(withheld_ + tier_bytes_, cache_.lent_of_tier()));
}

uint64_t Lender::step(bool holds_batch_mutex) {
    if (stepping_.exchange(true)) return kStepNs;
    holds_batch_mutex_ = holds_batch_mutex;
    wants_batch_mutex_ = false;
    uint64_t pause = kStepNs;
    try {
        balance();
    } catch (const std::exception& error) {
        if (!std::exchange(complained_, true)) log_(std::string("cannot resize the slots: ") + error.what());
        pause = kCalmNs;
    }
    account();
    stepping_ = false;
    return pause;
}

void Lender::balance() {
    const uint64_t available = environment_.memory().takeable(), now = environment_.now_ns();
    const uint64_t fall = minus(std::exchange(last_available_, available), available);
    const uint64_t spare = minus(available, uint64_t(kHighMark * reserve_));
    if (stats_.lent_bytes || withheld_) cache_.lend_tier(0);  // what reads were still using
    if (!stats_.lent_bytes && now - withheld_at_ >= kCalmNs) fit_tier(std::min(spare, RamTier::kPieceBytes));
    if (spare < std::min<uint64_t>(stats_.lent_bytes, reserve_ / 4) || !stats_.lent_bytes) calm_since_ = now;

    if (available < kLowMark * reserve_) {
        lend(reserve_ - available + std::min(kStepsAhead * fall, reserve_));
    } else if (now - calm_since_ >= kCalmNs) {
        take_back(spare);
        if (lent_bytes() < stats_.lent_bytes || !wants_batch_mutex_) calm_since_ = now;
    }
}

void Lender::fit_tier(uint64_t spare) {
    const uint64_t due = minus(cache_.lent_of_tier(), withheld_);
    const uint64_t taken = due ? cache_.take_back_tier(std::min(spare, due)) : 0;
    // Less than a piece may be left over, which is then no longer the machine's.
    tier_bytes_ = spare >= due && withheld_ ? 0 : minus(tier_bytes_, taken);
}

uint64_t Lender::lent_bytes() const {
    return tier_bytes_ + sum(bytes_by_bank(&Cache::lent));
}

// From what the cache lacks, so that a step that failed halfway counts too.
void Lender::account() {
    const uint64_t lent = lent_bytes(), before = stats_.lent_bytes.exchange(lent);
    if (lent > before)
        log_(format("only %s of memory is available: gave back %s, which makes %s",
                    format_size(last_available_).c_str(), format_size(lent - before).c_str(),
                    format_size(lent).c_str()));
    if (lent < before)
        log_(format("memory is plentiful again: took back %s, which leaves %s", format_size(before - lent).c_str(),
                    format_size(lent).c_str()));
}

std::vector<uint64_t> Lender::bytes_by_bank(int (Cache::*slots)(int)) const {
    std::vector<uint64_t> bytes;
    for (const BankStore& store : cache_.supply().stores()) {
        const int bank = int(bytes.size());
        bytes.push_back(store.host || store.unified ? (cache_.*slots)(bank)*layout_.banks[bank].slot_bytes : 0);
    }
    return bytes;
}

bool Lender::resize(int bank, int change) {
    std::unique_lock held(batch_mutex_, std::defer_lock);
    if ((wants_batch_mutex_ = !holds_batch_mutex_ && !held.try_lock())) return false;
    cache_.resize_device_bank(bank, layout_.banks[bank].slots - cache_.lent(bank) + change);
    return true;
}

// The tier holds the colder experts.
void Lender::lend(uint64_t bytes) {
    uint64_t done = cache_.lend_tier(bytes);
    tier_bytes_ += done;
    std::vector<uint64_t> lendable = bytes_by_bank(&Cache::lendable);
    const double share = std::min(1.0, minus(bytes, done) / (sum(lendable) + 1e-9));
    for (int bank = 0; bank < int(lendable.size()); ++bank) {
        if (!cache_.supply().stores()[bank].host) continue;
        const int slots = int(std::ceil(share * cache_.lendable(bank) - 1e-6));
        done += (slots > 0 ? cache_.lend_host_slots(bank, slots) : 0) * layout_.banks[bank].slot_bytes;
        lendable[bank] = 0;
    }
    // A GPU's binding loses its contents as it shrinks, so a few give much.
    while (done < bytes && sum(lendable)) {
        const int bank = int(std::max_element(lendable.begin(), lendable.end()) - lendable.begin());
        const Bank& giver = layout_.banks[bank];
        const int step = std::max(giver.binding_slots / 2, int((bytes - done) / giver.slot_bytes) + 1);
        const int slots = std::min({cache_.lendable(bank), (giver.slots - cache_.lent(bank)) / 2, step});
        if (!resize(bank, -slots)) break;
        done += slots * layout_.banks[bank].slot_bytes;
        lendable[bank] = cache_.lendable(bank) * layout_.banks[bank].slot_bytes;
    }
}

void Lender::take_back(uint64_t bytes) {
    uint64_t done = 0;
    const std::vector<uint64_t> lent = bytes_by_bank(&Cache::lent);
    const double share = std::min(1.0, bytes / (sum(lent) + 1e-9));
    for (int bank = 0; bank < int(lent.size()); ++bank) {
        const int slots = lent[bank] ? int(share * cache_.lent(bank) + 1e-3) : 0;
        const bool host = bool(cache_.supply().stores()[bank].host);
        if (slots == 0 || (!host && 4 * slots < cache_.lent(bank))) continue;
        if (host) cache_.take_back_host_slots(bank, slots);
        if (host || resize(bank, slots)) done += slots * layout_.banks[bank].slot_bytes;
    }
    if (done == sum(lent)) fit_tier(minus(bytes, done));
}

}  // namespace moe
