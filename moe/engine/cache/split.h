// Shares a layer's absent experts between the CPU and the bus, by rates that it measures as they work.
#pragma once

#include <optional>

#include "engine/cache/store.h"

namespace moe {

// Bytes a nanosecond, lately. A stall counts in full, since a token waits for all of it.
class Rate {
public:
    explicit Rate(double assumed);

    void note(uint64_t bytes, uint64_t ns, uint64_t now);
    double ns_for(double bytes) const { return bytes * ns_ / bytes_; }
    // Whether it has gone unused for so long that another try costs next to nothing.
    bool is_stale(uint64_t now) const { return now > stale_at_; }

private:
    double bytes_, ns_;
    uint64_t stale_at_ = 0;
};

// What one bus has yet to upload.
class BusClock {
public:
    // An upload, with all that the bus has carried since it was last idle.
    struct Run {
        Bus::Ticket ticket = 0;
        uint64_t since = 0, bytes = 0;
    };

    BusClock();

    const Rate& rate() const { return rate_; }
    double backlog_ns(Bus& bus, uint64_t now) const;
    Run upload(Bus& bus, const std::vector<Bus::Move>& moves, uint64_t bytes, Environment& environment);
    // For a run that was waited for.
    void landed(const Run& run, uint64_t now);

private:
    Rate rate_;
    Run last_;
};

class Split {
public:
    struct Load {
        int in_ram, landing;               // experts. Only the CPU takes those that a drive is still reading
        uint64_t first_bytes, last_bytes;  // of one: its last part, and those before it
        double drive_ns, backlog_ns;
        int unpinned_slots, free_slots;
    };
    // The bus takes some experts whole, and of others the last part, while the CPU is busy with the first ones.
    struct Choice {
        int whole = 0, last_only = 0;
    };

    // Unless `share` fixes the CPU's.
    explicit Split(std::optional<double> share);

    // Whether an absent expert is left to choose(). If not, it takes a slot.
    bool offers(bool in_ram, const Rate& bus, uint64_t now);
    Choice choose(const Load& load, const Rate& bus, uint64_t now);
    // How long the bus can be given to other work before the next route may need it.
    double spare_ns(uint64_t now) const { return minus(ends_at_, now) + gap_ns_; }

    void computed(uint64_t bytes, uint64_t ns, uint64_t now) { cpu_.note(bytes, ns, now); }
    void layer_ended(uint64_t now) { ends_at_ = ended_at_ = now; }

private:
    double time_of(const Load& load, const Rate& bus, Choice choice) const;

    const std::optional<double> share_;
    double owed_ = 0;  // of an expert, to the CPU
    Rate cpu_;
    uint64_t ends_at_ = 0, ended_at_ = 0;
    double gap_ns_ = 0;  // from the end of a layer's experts to the next route
};

}  // namespace moe
