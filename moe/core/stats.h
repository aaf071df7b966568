// What the streamer has done so far. Any thread may add to a counter or read it.
#pragma once

#include <atomic>

#include "core/json.h"

namespace moe {

struct Stats {
    using Counter = std::atomic<uint64_t>;

    // Each distinct expert counts once per layer and batch, as one of these three.
    Counter hits{0}, prefetch_hits{0}, misses{0};
    Counter prefetched{0}, prefetch_wasted{0}, refilled{0}, substituted{0}, evictions{0}, ram_hits{0};
    Counter bytes_read{0}, read_errors{0};
    Counter decode_tokens{0}, prompt_tokens{0}, handovers{0}, offloaded_prompts{0};
    Counter remap_ns{0}, wait_ns{0}, batch_ns{0}, drive_ns{0};

    explicit Stats(size_t layers = 0) : resident(layers) {}
    std::vector<std::atomic<int>> resident;  // experts in slots, by layer
};

// The stats at one moment, with the facts that give them meaning.
struct Report {
    struct Figure {
        const char* name;
        const char* help;
        double value;
    };

    std::string device, engine, policy;
    int slots = 0;
    uint64_t slot_bytes = 0;
    bool direct_io = false;
    int experts_per_layer = 0;
    std::vector<int> blocks, resident;
    std::vector<Figure> counters;

    void count(const Stats& stats);
    double counter(std::string_view name) const;

    Json json() const;
    std::string summary() const;
    std::string prometheus() const;
};

}  // namespace moe
