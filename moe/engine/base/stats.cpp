#include "engine/base/stats.h"

#include <algorithm>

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

void Report::add_worker(const std::string& address, const Report& worker) {
    addresses.push_back(address);
    workers.push_back(worker);
    device += (device.empty() ? "" : ",") + address;
    slots += worker.slots;
    slot_bytes += worker.slot_bytes;
    lent_bytes += worker.lent_bytes;
    idle_bytes += worker.idle_bytes;
    held_experts += worker.held_experts;
    ram_slots += worker.ram_slots;
    ram_resident += worker.ram_resident;
    direct_io &= worker.direct_io;
    comparisons.insert(comparisons.end(), worker.comparisons.begin(), worker.comparisons.end());
    experts_per_layer = std::max(experts_per_layer, worker.experts_per_layer);
    for (size_t i = 0; i < worker.blocks.size(); ++i) {
        const auto place = std::lower_bound(blocks.begin(), blocks.end(), worker.blocks[i]) - blocks.begin();
        blocks.insert(blocks.begin() + place, worker.blocks[i]);
        resident.insert(resident.begin() + place, worker.resident[i]);
    }
    // Every machine sees every token, and the server's batches last as long as the workers'.
    for (Figure& figure : counters) {
        const std::string_view name = figure.name;
        if (name == "between_ms") {
            figure.value = std::max(0.0, figure.value - worker.counter("remap_ms"));
        } else if (name == "drive_ms") {
            figure.value = std::max(figure.value, worker.counter(name));
        } else if (split(name, '_').back() != "tokens") {
            figure.value += worker.counter(name);
        }
    }
}

std::string Report::summary() const {
    const double used = std::max(1.0, counter("used"));
    return format("moe-stream: %d slots (%s) on %s, %s reads by %s\n", slots, format_size(slot_bytes).c_str(),
                  device.c_str(), direct_io ? "direct" : "buffered", engine.c_str()) +
           format("moe-stream: %.0f experts used: %.1f%% hits, %.1f%% prefetch hits, %.1f%% misses\n", counter("used"),
                  100 * counter("hits") / used, 100 * counter("prefetch_hits") / used, 100 * counter("misses") / used) +
           format("moe-stream: %.0f prefetched (%.0f wasted), %.0f substituted, %.0f evictions\n",
                  counter("prefetched"), counter("prefetch_wasted"), counter("substituted"), counter("evictions")) +
           (counter("cpu_computed") > 0
                ? format("moe-stream: %.0f computed on the CPU in %.0f ms, %.0f moved to a slot\n",
                         counter("cpu_computed"), counter("cpu_ms"), counter("promoted"))
                : "") +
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

static std::string describe_workers(const Report& report) {
    std::string out;
    const auto add = [&](const std::string& name, const char* help, const auto& value) {
        out += describe_metric("worker_" + name, help);
        for (size_t i = 0; i < report.workers.size(); ++i) {
            out += format("pymoe_worker_%s{worker=\"%s\"} %.0f\n", name.c_str(), report.addresses[i].c_str(),
                          double(value(report.workers[i])));
        }
    };
    if (report.workers.empty()) return out;
    for (const Figure& figure : report.counters)
        add(format("%s_total", figure.name), figure.help,
            [&](const Report& each) { return each.counter(figure.name); });
    add("layers", "Layers whose experts it streams", [](const Report& each) { return each.blocks.size(); });
    add("slots", "Experts that fit in its memory", [](const Report& each) { return each.slots; });
    add("ram_slots", "Experts that fit in its RAM tier", [](const Report& each) { return each.ram_slots; });
    add("slot_bytes", "Memory taken by its slots", [](const Report& each) { return each.slot_bytes; });
    return out;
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
    out += metric("held_experts", "Experts in a slot or in the RAM tier", held_experts);
    out += metric("idle_bytes", "Memory of the slots and the RAM tier that its owners may claim", double(idle_bytes));
    out += metric("direct_io", "1 if reads bypass the page cache", direct_io);
    out += metric("experts_per_layer", "Experts in a layer", experts_per_layer);
    out += describe_metric("resident_experts", "A layer's experts that are in slots");
    for (size_t i = 0; i < blocks.size(); ++i)
        out += format("pymoe_resident_experts{layer=\"%d\"} %d\n", blocks[i], resident[i]);
    return out + describe_workers(*this);
}

}  // namespace moe
