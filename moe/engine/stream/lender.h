// Gives the RAM tier and the slots back while the machine is short of memory, and takes them again once it is calm.
#pragma once

#include "engine/cache/cache.h"

namespace moe {

class Lender {
public:
    // It keeps about `reserve` bytes available. Whoever runs a batch holds `batch_mutex`.
    Lender(Environment& environment, const Layout& layout, Cache& cache, std::mutex& batch_mutex, uint64_t reserve,
           Stats& stats, Log log);

    // Call with `batch_mutex` held.
    void between_batches();
    // The tier is to lack that much besides. More goes at once, and less comes back a piece at a time.
    void withhold(uint64_t bytes);

private:
    uint64_t step(bool holds_batch_mutex);
    void balance();
    void fit_tier(uint64_t spare);
    void lend(uint64_t bytes);
    void take_back(uint64_t bytes);
    uint64_t lent_bytes() const;
    void account();
    // The bytes that its banks in RAM could lend, or have lent, by bank.
    std::vector<uint64_t> bytes_by_bank(int (Cache::*slots)(int)) const;
    // False if a batch is running. The next between_batches() then steps in.
    bool resize(int bank, int change);

    Environment& environment_;
    const Layout& layout_;
    Cache& cache_;
    std::mutex& batch_mutex_;
    const uint64_t reserve_;
    Stats& stats_;
    const Log log_;

    uint64_t last_available_ = 0, calm_since_ = 0;
    uint64_t tier_bytes_ = 0;  // that are lent to the machine
    uint64_t withheld_ = 0, withheld_at_ = 0;
    bool complained_ = false, holds_batch_mutex_ = false;
    std::atomic<bool> stepping_{false}, wants_batch_mutex_{false};
    std::unique_ptr<Worker> worker_;
};

}  // namespace moe
