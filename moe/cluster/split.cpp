#include "cluster/split.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moe {

Capacity capacity_of(uint64_t own_bytes, uint64_t ram_bytes, int devices, const Settings& settings,
                     double expert_bytes) {
    constexpr double kMemoryForLayers = 0.8;
    Capacity capacity{kMemoryForLayers * (own_bytes + double(ram_bytes) / devices)};
    const Budget slots = settings.slots.value_or(Budget());
    if (slots.unit == Budget::Unit::Share) capacity.share = slots.amount;
    if (slots.unit == Budget::Unit::Count || slots.unit == Budget::Unit::Bytes) {
        const double unit = slots.unit == Budget::Unit::Count ? expert_bytes : 1;
        capacity.bytes = (slots.amount * unit + settings.ram_bytes.value_or(0)) / devices;
    }
    for (size_t drive = 0; drive <= settings.mirrors.size(); ++drive) {
        capacity.drive_rate += settings.pace.empty() ? settings.drive_rate
                                                     : 1e9 * settings.pace[std::min(drive, settings.pace.size() - 1)];
    }
    capacity.drive_rate /= devices;
    return capacity;
}

std::vector<int> count_layers(const std::vector<Capacity>& machines, int layers, double layer_bytes) {
    std::vector<int> counts(machines.size());
    const auto burden = [&](size_t i) {
        const double bytes = (counts[i] + 1) * layer_bytes;
        return std::pair(bytes * (1 - machines[i].share_of(bytes)) / machines[i].drive_rate, bytes / machines[i].bytes);
    };
    for (int layer = 0; layer < layers; ++layer) {
        size_t lightest = 0;
        for (size_t i = 1; i < machines.size(); ++i) lightest = burden(i) < burden(lightest) ? i : lightest;
        ++counts[lightest];
    }
    return counts;
}

std::vector<int> count_layers(const std::vector<double>& weights, int layers) {
    const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
    std::vector<int> counts;
    double before = 0;
    for (const double weight : weights) {
        counts.push_back(int(std::lround((before + weight) / total * layers) - std::lround(before / total * layers)));
        before += weight;
    }
    return counts;
}

std::vector<int> deal_layers(const std::vector<int>& counts, int runs, const std::function<bool(int, int)>& has) {
    const int machines = int(counts.size());
    for (const int count : counts) runs = count > 0 ? std::min(runs, count) : runs;
    std::vector<int> owners;
    for (int run = 0; run < runs; ++run) {
        for (int i = 0; i < machines; ++i)
            owners.insert(owners.end(), (run + 1) * counts[i] / runs - run * counts[i] / runs, i);
    }

    std::vector<int> left = counts, chances(machines);
    for (int i = 0; i < machines; ++i) {
        for (int layer = 0; layer < int(owners.size()); ++layer) chances[i] += has(i, layer);
    }
    for (int layer = 0; layer < int(owners.size()); ++layer) {
        // First whoever would otherwise go short, and then whose turn it is.
        const auto claim = [&, next = owners[layer]](int i) {
            return std::tuple(left[i] > 0, left[i] >= chances[i], i == next, left[i]);
        };
        int owner = -1;
        for (int i = 0; i < machines; ++i) owner = has(i, layer) && (owner < 0 || claim(i) > claim(owner)) ? i : owner;
        for (int i = 0; i < machines; ++i) chances[i] -= has(i, layer);
        if ((owners[layer] = owner) >= 0) --left[owner];
    }
    return owners;
}

}  // namespace moe
