#include "engine/cache/layout.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>

namespace moe {
namespace {

constexpr int kWideningDivisor = 3;
constexpr int kTokensWithoutPasses = 32;

uint64_t slot_bytes(const Index& index, int layer, const Placement& placement) {
    uint64_t sum = 0;
    for (const Part& part : index.layers[layer].parts) {
        sum += placement.host ? block_span(part.bytes, index.alignment()) : part.bytes;
    }
    return sum;
}

int most_slots(const Layer& layer, const Placement& placement) {
    uint64_t most = kMaxExperts;
    if (placement.host) return int(most);
    for (const Part& part : layer.parts) {
        const uint64_t weights = part.tensor.shape[0] * part.tensor.shape[1];
        most = std::min({most, placement.max_tensor_bytes / part.bytes, placement.max_tensor_weights / weights});
    }
    if (most == 0) throw Error("one expert is larger than a GPU buffer may be: set ONEBIT_MOE_DEVICE=cpu");
    return int(most);
}

int experts_in(const Index& index, const std::vector<int>& layers) {
    int sum = 0;
    for (int layer : layers) sum += index.layers[layer].experts;
    return sum;
}

std::vector<Bank> group(const Index& index, const std::vector<Placement>& placements, std::optional<double> share,
                        bool per_layer) {
    std::map<std::pair<int, int>, std::vector<int>> alike;
    for (int layer = 0; layer < int(index.layers.size()); ++layer) {
        alike[{placements[layer].device, per_layer ? layer : index.layers[layer].size_class}].push_back(layer);
    }
    std::vector<Bank> banks;
    for (const auto& [key, layers] : alike) {
        const Placement& placement = placements[layers[0]];
        const double fitting =
            most_slots(index.layers[layers[0]], placement) / (share.value_or(placement.share) * index.experts + 1e-9);
        const size_t per_bank =
            placement.host ? layers.size() : size_t(std::clamp<double>(fitting + 1e-6, 1, kMaxBlocks));
        const size_t count = (layers.size() + per_bank - 1) / per_bank, first = banks.size();
        banks.resize(first + count, Bank{{}, placement, 0, 1, slot_bytes(index, layers[0], placement)});
        // Dealt in turn: early and late layers want different shares, and only layers in one bank can trade.
        for (size_t i = 0; i < layers.size(); ++i) banks[first + i % count].layers.push_back(layers[i]);
    }
    return banks;
}

// Gives one slot at a time to the bank that has the smallest share of its experts.
void fill(const Index& index, std::vector<Bank>& banks, double room, bool in_bytes) {
    std::vector<int> experts, most;
    std::priority_queue<std::pair<double, int>, std::vector<std::pair<double, int>>, std::greater<>> neediest;
    for (const Bank& bank : banks) {
        experts.push_back(experts_in(index, bank.layers));
        most.push_back(std::min(experts.back(), most_slots(index.layers[bank.layers[0]], bank.placement)));
        neediest.emplace(1.0 / experts.back(), int(neediest.size()));
    }
    while (!neediest.empty()) {
        const int i = neediest.top().second;
        neediest.pop();
        const double cost = in_bytes ? banks[i].slot_bytes : 1;
        if (banks[i].slots == most[i] || cost > room) continue;
        room -= cost;
        neediest.emplace(double(++banks[i].slots) / experts[i], i);
    }
}

// A bank of a few odd layers would be too small for one of them, and a long prompt would read those for every
// micro-batch. It takes the slots from its device's large banks, if that costs them little.
void widen_small_banks(const Index& index, std::vector<Bank>& banks, bool in_bytes) {
    const auto cost = [&](const Bank& bank) { return in_bytes ? double(bank.slot_bytes) : 1; };
    const auto spare = [&](const Bank& bank) { return std::max(0, bank.slots - 2 * index.experts); };
    const auto lacking = [&](const Bank& bank) {
        const Layer& layer = index.layers[bank.layers[0]];
        return layer.experts > most_slots(layer, bank.placement) ? 0 : std::max(0, layer.experts - bank.slots);
    };
    struct Totals {
        double all = 0, spare = 0, lacking = 0;
    };
    std::map<int, Totals> devices;
    for (const Bank& bank : banks) {
        Totals& device = devices[bank.placement.device];
        device.all += bank.slots * cost(bank);
        device.spare += spare(bank) * cost(bank);
        device.lacking += lacking(bank) * cost(bank);
    }
    for (auto [number, device] : devices) {
        if (device.lacking > std::min(device.spare, device.all / kWideningDivisor)) continue;
        std::vector<Bank*> own;
        for (Bank& bank : banks) {
            if (bank.placement.device == number) own.push_back(&bank);
        }
        for (Bank* bank : own) bank->slots += lacking(*bank);
        const auto plenty = [&](const Bank* bank) {
            return spare(*bank) ? double(bank->slots) / bank->layers.size() : 0;
        };
        while (device.lacking > 0) {
            Bank& richest =
                **std::max_element(own.begin(), own.end(), [&](auto a, auto b) { return plenty(a) < plenty(b); });
            --richest.slots;
            device.lacking -= cost(richest);
        }
    }
}

}  // namespace

int Bank::fewest_slots(const Index& index) const {
    return std::min(sure_slots(), idle_slots ? kTokensWithoutPasses * index.top_k : index.experts);
}

int Layout::slots() const {
    return banks.empty() ? 0 : banks.back().first_slot + banks.back().slots;
}

uint64_t Layout::bytes() const {
    uint64_t sum = 0;
    for (const Bank& bank : banks) sum += bank.slots * bank.slot_bytes;
    return sum;
}

uint64_t Layout::sure_bytes() const {
    uint64_t sum = 0;
    for (const Bank& bank : banks) sum += bank.sure_slots() * bank.slot_bytes;
    return sum;
}

Shape Layout::shape(const Index& index) const {
    Shape shape{index.experts, index.top_k, bank_of_layer, {}};
    for (const Bank& bank : banks) shape.capacity.push_back(bank.slots);
    return shape;
}

void require_room(const Layout& layout, uint64_t needed, uint64_t available, const char* memory) {
    if (needed <= available) return;
    throw Error(format("ONEBIT_MOE_SLOTS asks for %s of %s and %s is available: use at most %d, or auto",
                       format_size(needed).c_str(), memory, format_size(available).c_str(),
                       int(0.9 * layout.slots() * available / needed)));
}

Layout lay_out(const Index& index, const std::vector<Placement>& placements, Budget budget, bool per_layer) {
    const bool in_bytes = budget.unit == Budget::Unit::Bytes;
    double whole = 0;
    for (int layer = 0; layer < int(index.layers.size()); ++layer) {
        whole += double(index.layers[layer].experts) * (in_bytes ? slot_bytes(index, layer, placements[layer]) : 1);
    }
    const double room = budget.unit == Budget::Unit::Share ? std::floor(budget.amount * whole + 1e-6) : budget.amount;

    Layout layout;
    const bool by_device = budget.unit == Budget::Unit::ByDevice;
    layout.banks =
        group(index, placements, by_device ? std::nullopt : std::optional(std::min(1.0, room / whole)), per_layer);
    const double least = in_bytes ? layout.bytes() : layout.banks.size();
    if (by_device) {
        for (Bank& bank : layout.banks)
            bank.slots = std::clamp(int(bank.placement.share * experts_in(index, bank.layers) + 1e-6), 1,
                                    most_slots(index.layers[bank.layers[0]], bank.placement));
    } else if (budget.unit != Budget::Unit::Auto) {  // `auto` that nobody has sized yet takes the least
        if (room < least) {
            throw Error(
                format("ONEBIT_MOE_SLOTS is too small for this model: the smallest value that works is %zu (%s)",
                       layout.banks.size(), format_size(layout.bytes()).c_str()));
        }
        fill(index, layout.banks, room - least, in_bytes);
    }
    widen_small_banks(index, layout.banks, in_bytes || by_device);
    for (Bank& bank : layout.banks) {
        // Room for all would give each expert a fixed slot.
        const int experts = experts_in(index, bank.layers);
        const int most = std::min(experts - 1, most_slots(index.layers[bank.layers[0]], bank.placement));
        bank.slots += bank.idle_slots =
            std::max(0, std::min(int(bank.placement.idle_share * experts), most - bank.slots));
    }

    layout.bank_of_layer.resize(index.layers.size());
    int next_slot = 0;
    for (size_t i = 0; i < layout.banks.size(); ++i) {
        layout.banks[i].first_slot = next_slot;
        next_slot += layout.banks[i].slots;
        for (int layer : layout.banks[i].layers) layout.bank_of_layer[layer] = int(i);
    }
    return layout;
}

}  // namespace moe
