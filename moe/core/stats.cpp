#include "core/stats.h"

namespace moe {

void Report::count(const Stats& s) {
    const double hits = s.hits, prefetch_hits = s.prefetch_hits, misses = s.misses;
    const double remap_ms = s.remap_ns / 1e6, wait_ms = s.wait_ns / 1e6;
    counters = {
        {"used", "Experts needed, each once per layer and batch", hits + prefetch_hits + misses},
        {"hits", "Experts found in a slot", hits},
        {"prefetch_hits", "Experts that a prediction had fetched", prefetch_hits},
        {"misses", "Experts fetched because a batch needed them", misses},
        {"prefetched", "Experts fetched on a prediction", double(s.prefetched)},
        {"prefetch_wasted", "Predicted experts that the router did not pick", double(s.prefetch_wasted)},
        {"refilled", "Experts fetched from the saved hot set", double(s.refilled)},
        {"substituted", "Missing experts replaced by a stand-in", double(s.substituted)},
        {"evictions", "Experts that gave up their slot", double(s.evictions)},
        {"ram_hits", "Fetches served by the RAM tier", double(s.ram_hits)},
        {"bytes_read", "Expert bytes read from the drive", double(s.bytes_read)},
        {"read_errors", "Reads that failed, retries included", double(s.read_errors)},
        {"decode_tokens", "Tokens in decode batches", double(s.decode_tokens)},
        {"prompt_tokens", "Tokens in prompt batches", double(s.prompt_tokens)},
        {"handovers", "Times that a layer's route went to the host", double(s.handovers)},
        {"offloaded_prompts", "Layers of a prompt that upstream ran on a GPU from host slots",
         double(s.offloaded_prompts)},
        {"remap_ms", "Time spent pinning, remapping, predicting and waiting", remap_ms + wait_ms},
        {"wait_ms", "Time spent waiting for reads", wait_ms},
        {"between_ms", "The rest of the batches' time: compute", std::max(0.0, s.batch_ns / 1e6 - remap_ms - wait_ms)},
        {"drive_ms", "Time with at least one read in flight", s.drive_ns / 1e6},
    };
    resident.assign(s.resident.begin(), s.resident.end());
}

double Report::counter(std::string_view name) const {
    for (const Figure& figure : counters) {
        if (figure.name == name) return figure.value;
    }
    throw std::logic_error("no such counter");
}

Json Report::json() const {
    Json out;
    out.add("device", device).add("slots", slots).add("slot_bytes", slot_bytes).add("direct_io", direct_io);
    out.add("engine", engine).add("policy", policy);
    for (const Figure& figure : counters) {
        const bool time = std::string_view(figure.name).find("_ms") != std::string_view::npos;
        time ? out.add(figure.name, figure.value) : out.add(figure.name, uint64_t(figure.value));
    }
    return out;
}

std::string Report::summary() const {
    const double used = std::max(1.0, counter("used"));
    return format("moe-stream: %d slots (%s) on %s, %s reads by %s\n", slots, format_size(slot_bytes).c_str(),
                  device.c_str(), direct_io ? "direct" : "buffered", engine.c_str()) +
           format("moe-stream: %.0f experts used: %.1f%% hits, %.1f%% prefetch hits, %.1f%% misses\n", counter("used"),
                  100 * counter("hits") / used, 100 * counter("prefetch_hits") / used, 100 * counter("misses") / used) +
           format("moe-stream: %.0f prefetched (%.0f wasted), %.0f substituted, %.0f evictions\n",
                  counter("prefetched"), counter("prefetch_wasted"), counter("substituted"), counter("evictions")) +
           format("moe-stream: %s read, %.0f read errors\n", format_size(uint64_t(counter("bytes_read"))).c_str(),
                  counter("read_errors")) +
           format("moe-stream: %.0f ms in remap, %.0f ms of it waiting for reads, %.0f ms between\n",
                  counter("remap_ms"), counter("wait_ms"), counter("between_ms"));
}

std::string Report::prometheus() const {
    std::string out;
    const auto describe = [&](const std::string& name, const char* type, const char* help) {
        out += format("# HELP %s %s\n# TYPE %s %s\n", name.c_str(), help, name.c_str(), type);
    };
    const auto sample = [&](const std::string& name, const char* type, const char* help, double value) {
        describe(name, type, help);
        out += format("%s %.0f\n", name.c_str(), value);
    };
    for (const Figure& figure : counters)
        sample(format("pymoe_%s_total", figure.name), "counter", figure.help, figure.value);
    sample("pymoe_slots", "gauge", "Experts that fit in memory", slots);
    sample("pymoe_slot_bytes", "gauge", "Memory taken by all slots", double(slot_bytes));
    sample("pymoe_direct_io", "gauge", "1 if reads bypass the page cache", direct_io);
    sample("pymoe_experts_per_layer", "gauge", "Experts in a layer", experts_per_layer);
    describe("pymoe_resident_experts", "gauge", "A layer's experts that are in slots");
    for (size_t i = 0; i < blocks.size(); ++i)
        out += format("pymoe_resident_experts{layer=\"%d\"} %d\n", blocks[i], resident[i]);
    return out;
}

}  // namespace moe
