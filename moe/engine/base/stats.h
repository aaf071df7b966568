// What the streamer has done so far. Any thread may add to a counter or read it.
#pragma once

#include <atomic>

#include "engine/base/text.h"

namespace moe {

// A counter's value at one moment. A name that ends in _ms is a time.
struct Figure {
    const char* name;
    const char* help;
    double value;

    bool is_time() const;
};

class Stats {
public:
    // Declaring one below is all that it takes to have it in the JSON and the metrics. Times count nanoseconds.
    class Counter : public std::atomic<uint64_t> {
    public:
        Counter(Stats* stats, const char* name, const char* help);
    };

    explicit Stats(size_t layers = 0) : resident(layers) {}
    std::vector<Figure> figures() const;

private:
    std::vector<std::pair<const Counter*, Figure>> listed_;

public:
    // Each distinct expert counts once per hand-over, as one of these three.
    Counter hits{this, "hits", "Experts found in a slot"};
    Counter prefetch_hits{this, "prefetch_hits", "Experts that a prediction had fetched"};
    Counter misses{this, "misses", "Experts fetched because a batch needed them"};

    Counter prefetched{this, "prefetched", "Experts fetched on a prediction"};
    Counter prefetch_wasted{this, "prefetch_wasted", "Predicted experts that the router did not pick"};
    Counter router_checks{this, "router_checks", "Under a trace: experts predicted from their own layer's input"};
    Counter router_errors{this, "router_errors", "Those of them that the router did not pick"};
    Counter refilled{this, "refilled", "Experts fetched into free slots without being asked for"};
    Counter substituted{this, "substituted", "Missing experts replaced by a substitute"};
    Counter evictions{this, "evictions", "Experts that gave up their slot"};

    Counter ram_hits{this, "ram_hits", "Misses that the RAM tier served"};
    Counter ram_filled{this, "ram_filled", "Experts read into the RAM tier while idle"};
    Counter uploaded_bytes{this, "uploaded_bytes", "Bytes copied from the RAM tier to slots"};
    Counter downloaded_bytes{this, "downloaded_bytes", "Bytes copied from slots to the RAM tier"};
    Counter passed_through{this, "passed_through", "Evictions of experts that only a prompt had used"};
    Counter carried_bytes{this, "carried_bytes", "Bytes that passes copied between a GPU and RAM, apart from experts"};
    Counter shelved_bytes{this, "shelved_bytes", "Bytes that passes kept in a GPU's slots instead"};
    Counter cpu_computed{this, "cpu_computed", "Experts that the CPU computed for a card, whole or in part"};
    Counter cpu_bytes{this, "cpu_bytes", "Bytes of weights that the CPU computed for a card"};
    Counter promoted{this, "promoted", "Experts that earned a slot after the CPU had computed them"};

    Counter bytes_read{this, "bytes_read", "Expert bytes read from the drives"};
    Counter mirror_bytes{this, "mirror_bytes", "The part of bytes_read that came from mirrors"};
    Counter needed_bytes{this, "needed_bytes", "Bytes of experts that batches used and only a drive had"};
    Counter table_bytes{this, "table_bytes", "Bytes of per-layer embeddings read from the drive"};
    Counter read_errors{this, "read_errors", "Reads that failed, retries included"};

    Counter decode_tokens{this, "decode_tokens", "Tokens in decode batches"};
    Counter prompt_tokens{this, "prompt_tokens", "Tokens in prompt batches"};
    Counter one_pass_tokens{this, "one_pass_tokens", "Tokens of batches that went through the layers in one pass"};
    Counter handovers{this, "handovers", "Times that a layer's route went to the host"};
    Counter offloaded_prompts{this, "offloaded_prompts",
                              "Layers of a prompt that upstream ran on a GPU from host slots"};

    Counter remap_ns{this, "remap_ms", "Time that batches spent pinning, remapping and waiting"};
    Counter wait_ns{this, "wait_ms", "The part of remap_ms spent waiting for experts"};
    Counter copy_wait_ns{this, "copy_wait_ms", "The part of wait_ms spent waiting for uploads"};
    Counter cpu_wait_ns{this, "cpu_wait_ms", "The part of wait_ms spent on the CPU's share"};
    Counter between_ns{this, "between_ms", "The rest of the batches' time: compute"};
    Counter gpu_wait_ns{this, "gpu_wait_ms", "The part of between_ms spent waiting for a GPU's routes"};
    Counter predict_ns{this, "predict_ms", "Time spent predicting, beside the batches"};
    Counter cpu_ns{this, "cpu_ms", "Time in which the CPU was computing for a card"};
    Counter drive_ns{this, "drive_ms", "Time with at least one read in flight"};

    std::vector<std::atomic<int>> resident;  // experts in slots, by layer
    std::atomic<int> ram_resident{0};
    std::atomic<uint64_t> lent_bytes{0};
};

// In Prometheus' text format. It is a counter if its name ends in _total, and else a gauge.
std::string metric(const std::string& name, const char* help, double value);

// The CPU's kernel for one type and shape, against a card's.
struct Comparison {
    std::string device, type;
    int64_t columns = 0, rows = 0, results = 0, differing = 0;
    int tokens = 0;  // the largest batch that the CPU takes
};

// The stats at one moment, with the facts that give them meaning.
struct Report {
    std::string device, engine, policy;
    int slots = 0, ram_slots = 0, ram_resident = 0, held_experts = 0;
    uint64_t slot_bytes = 0, lent_bytes = 0, idle_bytes = 0;
    bool direct_io = false;
    int experts_per_layer = 0;
    std::vector<int> blocks, resident;
    std::vector<Figure> counters;
    std::vector<Comparison> comparisons;
    std::vector<std::string> addresses;
    std::vector<Report> workers;  // at those. The rest includes them

    void add_worker(const std::string& address, const Report& worker);
    double counter(std::string_view name) const;
    std::string summary() const;
    std::string prometheus() const;
};

}  // namespace moe
