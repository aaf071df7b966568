// Memory that a plan sets aside for a context, a pass or checkpoints holds experts until its owner claims it.
#pragma once

#include <map>

#include "engine/stream/lender.h"

namespace moe {

class IdleMemory {
public:
    static constexpr int kRam = -1;  // the other pools are the layout's devices

    // One owner's part in a pool. It must not outlive the streamer.
    class Account {
    public:
        Account(IdleMemory& memory, int pool) : memory_(memory), pool_(pool) {}
        Account(const Account&) = delete;
        ~Account();

        // These wait for the batch that is under way, so they cannot be called from within one. When they return, the
        // cache has let go of what it must. Only a GPU's can fail: it throws an Error, and may be tried again.
        void leave_idle(uint64_t bytes) { set(int64_t(bytes)); }
        // Of what the plan counts as idle from the start.
        void claim(uint64_t bytes) { set(-int64_t(bytes)); }

    private:
        void set(int64_t given);

        IdleMemory& memory_;
        const int pool_;
        int64_t given_ = 0;
    };

    // `lender` may be null if the tier has no idle part. Whoever runs a batch holds `batch_mutex`.
    IdleMemory(const Layout& layout, IdleRam ram, Cache& cache, Lender* lender, std::mutex& batch_mutex, Log log);

    // That have memory now. Any thread may ask.
    int slots(int bank) const { return slots_[bank]; }
    uint64_t bytes() const;

private:
    void fit(int pool);
    void resize(int bank, int slots);

    const Layout& layout_;
    const IdleRam ram_;
    Cache& cache_;
    Lender* const lender_;
    std::mutex& batch_mutex_;
    const Log log_;
    std::map<int, int64_t> given_;  // by pool
    std::vector<std::atomic<int>> slots_;
    bool complained_ = false;
};

}  // namespace moe
