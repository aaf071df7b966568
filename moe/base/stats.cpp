#include "base/stats.h"

namespace moe {

bool Figure::is_time() const {
    return split(name, '_').back() == "ms";
}

Stats::Counter::Counter(Stats* stats, const char* name, const char* help) : std::atomic<uint64_t>(0) {
    stats->listed_.push_back({this, {name, help, 0}});
}

std::vector<Figure> Stats::figures() const {
    std::vector<Figure> all = {{"used", "Experts needed, each once per hand-over", 0}};
    for (auto [counter, figure] : listed_) {
        figure.value = double(*counter) / (figure.is_time() ? kMillisecond : 1);
        if (counter == &hits || counter == &prefetch_hits || counter == &misses) all[0].value += figure.value;
        all.push_back(figure);
    }
    return all;
}

double Report::counter(std::string_view name) const {
    for (const Figure& figure : counters) {
        if (figure.name == name) return figure.value;
    }
    throw std::logic_error("no such counter");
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

static std::string describe_metric(const std::string& name, const char* help) {
    const bool counter = name.size() > 6 && name.substr(name.size() - 6) == "_total";
    return format("# HELP pymoe_%s %s\n# TYPE pymoe_%s %s\n", name.c_str(), help, name.c_str(),
                  counter ? "counter" : "gauge");
}

std::string metric(const std::string& name, const char* help, double value) {
    return describe_metric(name, help) + format("pymoe_%s %.0f\n", name.c_str(), value);
}

std::string Report::prometheus() const {
    std::string out;
    for (const Figure& figure : counters) out += metric(format("%s_total", figure.name), figure.help, figure.value);
    out += metric("slots", "Experts that fit in memory", slots);
    out += metric("slot_bytes", "Memory taken by all slots", double(slot_bytes));
    out +=
        metric("lent_bytes", "Memory of the slots and the RAM tier that the machine has for now", double(lent_bytes));
    out += metric("ram_slots", "Experts that fit in the RAM tier", ram_slots);
    out += metric("ram_resident", "Experts in the RAM tier", ram_resident);
    out += metric("direct_io", "1 if reads bypass the page cache", direct_io);
    out += metric("experts_per_layer", "Experts in a layer", experts_per_layer);
    out += describe_metric("resident_experts", "A layer's experts that are in slots");
    for (size_t i = 0; i < blocks.size(); ++i)
        out += format("pymoe_resident_experts{layer=\"%d\"} %d\n", blocks[i], resident[i]);
    return out;
}

}  // namespace moe
