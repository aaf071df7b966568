#include "engine/cache/layout.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <queue>

namespace moe {
namespace {

constexpr int kLeastOfALayer = 16;  // a bank that gives way keeps that part of one, which is about a token's experts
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

using Banks = std::vector<Bank*>;

std::vector<Bank> group(const std::vector<LayerSlots>& layers) {
    std::map<std::pair<int, int>, Bank> alike;
    for (int number = 0; number < int(layers.size()); ++number) {
        const LayerSlots& layer = layers[number];
        const Bank empty{{}, layer.placement, 0, 0, layer.binding_slots, 0, 1, layer.slot_bytes};
        Bank& bank = alike.try_emplace({layer.placement.device, layer.kind}, empty).first->second;
        bank.layers.push_back(number);
        bank.experts += layer.experts;
        bank.layer_experts = std::max(bank.layer_experts, layer.experts);
    }
    std::vector<Bank> banks;
    for (auto& [key, bank] : alike) banks.push_back(std::move(bank));
    return banks;
}

double cost_of(const Bank* bank, bool in_bytes) {
    return in_bytes ? double(bank->slot_bytes) : 1;
}

double share_of(const Bank* bank) {
    return double(bank->slots) / bank->experts;
}

// Gives one slot at a time to the bank that has the smallest share of its experts.
void fill(const Banks& banks, double room, bool in_bytes) {
    std::priority_queue<std::pair<double, Bank*>, std::vector<std::pair<double, Bank*>>, std::greater<>> neediest;
    for (Bank* bank : banks) {
        room -= bank->slots * cost_of(bank, in_bytes);
        neediest.emplace(share_of(bank), bank);
    }
    while (!neediest.empty()) {
        Bank* const bank = neediest.top().second;
        neediest.pop();
        if (bank->slots == bank->experts || cost_of(bank, in_bytes) > room) continue;
        room -= cost_of(bank, in_bytes);
        ++bank->slots;
        neediest.emplace(share_of(bank), bank);
    }
}

void fill_to_share(const Banks& banks) {
    double room = 0.5;
    for (Bank* bank : banks) {
        bank->slots = std::clamp(int(bank->placement.share * bank->experts + 1e-6), 1, bank->experts);
        room += bank->placement.share * bank->experts * bank->slot_bytes;
    }
    fill(banks, room, true);
}

// A long prompt reads a layer for every micro-batch unless its bank can hold it. So the banks of a device get room for
// one each, at the cost of the others' shares. Where that is too much, those with the most layers do.
void widen(Banks banks, bool in_bytes) {
    std::stable_sort(banks.begin(), banks.end(), [](Bank* a, Bank* b) { return a->layers.size() > b->layers.size(); });
    std::map<const Bank*, int> least;
    double all = 0, largest = 0;
    for (const Bank* bank : banks) {
        all += bank->slots * cost_of(bank, in_bytes);
        largest = std::max(largest, bank->layer_experts * cost_of(bank, in_bytes));
    }
    double left = all;
    for (const Bank* bank : banks)
        left -=
            (least[bank] = std::clamp(bank->layer_experts / kLeastOfALayer, 1, bank->slots)) * cost_of(bank, in_bytes);
    size_t served = 0, unserved = 0;
    for (const Bank* bank : banks) {
        const double cost = (bank->layer_experts - least[bank]) * cost_of(bank, in_bytes);
        (cost <= left ? served : unserved) += bank->layers.size();
        if (cost > left) continue;
        left -= cost;
        least[bank] = bank->layer_experts;
    }
    if (unserved && (served < unserved || all < 2 * largest)) return;

    double owed = 0;
    for (Bank* bank : banks) {
        owed += std::max(0, least[bank] - bank->slots) * cost_of(bank, in_bytes);
        bank->slots = std::max(bank->slots, least[bank]);
    }
    const auto plenty = [&](const Bank* bank) { return bank->slots > least[bank] ? share_of(bank) : 0; };
    while (owed > 0) {
        Bank* const richest =
            *std::max_element(banks.begin(), banks.end(), [&](Bank* a, Bank* b) { return plenty(a) < plenty(b); });
        --richest->slots;
        owed -= cost_of(richest, in_bytes);
    }
}

// Only memory in one piece can be backed in part, and room for all would give each expert a fixed slot.
void add_idle_slots(Bank& bank) {
    const int most = std::min(bank.experts - 1, bank.binding_slots) - bank.slots;
    bank.slots += bank.idle_slots = std::max(0, std::min(int(bank.placement.idle_share * bank.experts), most));
}

// A layer with fixed slots needs no hand-over, if it lies in one binding.
void keep_layers_whole(Bank& bank) {
    if (bank.slots == bank.experts && bank.binding_slots >= bank.layer_experts)
        bank.binding_slots -= bank.binding_slots % bank.layer_experts;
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

int Layout::bindings() const {
    int sum = 0;
    for (const Bank& bank : banks) sum += bank.bindings();
    return sum;
}

uint64_t Layout::sure_bytes() const {
    uint64_t sum = 0;
    for (const Bank& bank : banks) sum += bank.sure_slots() * bank.slot_bytes;
    return sum;
}

Shape Layout::shape(int top_k) const {
    Shape shape{0, top_k, bank_of_layer, {}};
    for (const Bank& bank : banks) {
        shape.experts = std::max(shape.experts, bank.layer_experts);
        shape.capacity.push_back(bank.slots);
    }
    return shape;
}

void require_room(const Layout& layout, uint64_t needed, uint64_t available, const char* memory) {
    if (needed <= available) return;
    throw Error(format("ONEBIT_MOE_SLOTS asks for %s of %s and %s is available: use at most %d, or auto",
                       format_size(needed).c_str(), memory, format_size(available).c_str(),
                       int(0.9 * layout.slots() * available / needed)));
}

Layout lay_out(const Index& index, const std::vector<Placement>& placements, Budget budget, bool per_layer) {
    std::vector<LayerSlots> layers;
    for (const Layer& layer : index.layers) {
        const int number = int(layers.size());
        layers.push_back({placements[number], layer.experts, kind_of(layer, per_layer),
                          slot_bytes(index, number, placements[number]), most_slots(layer, placements[number])});
    }
    return lay_out(layers, budget);
}

Layout lay_out(const std::vector<LayerSlots>& layers, Budget budget) {
    const bool by_device = budget.unit == Budget::Unit::ByDevice, in_bytes = budget.unit == Budget::Unit::Bytes;
    Layout layout{group(layers), {}};
    Banks all;
    std::map<int, Banks> devices;
    double whole = 0;
    for (Bank& bank : layout.banks) {
        devices[bank.placement.device].push_back(all.emplace_back(&bank));
        whole += bank.experts * cost_of(&bank, in_bytes);
    }
    if (!by_device && budget.unit != Budget::Unit::Auto) {  // `auto` that nobody has sized yet takes the least
        const double room =
            budget.unit == Budget::Unit::Share ? std::floor(budget.amount * whole + 1e-6) : budget.amount;
        if (room < (in_bytes ? layout.bytes() : all.size())) {
            throw Error(
                format("ONEBIT_MOE_SLOTS is too small for this model: the smallest value that works is %zu (%s)",
                       all.size(), format_size(layout.bytes()).c_str()));
        }
        fill(all, room, in_bytes);
    }
    for (const auto& [device, banks] : devices) {
        if (by_device) fill_to_share(banks);
        widen(banks, in_bytes || by_device);
    }
    for (Bank* bank : all) add_idle_slots(*bank), keep_layers_whole(*bank);

    layout.bank_of_layer.resize(layers.size());
    int next_slot = 0;
    for (size_t i = 0; i < layout.banks.size(); ++i) {
        layout.banks[i].first_slot = next_slot;
        next_slot += layout.banks[i].slots;
        for (int layer : layout.banks[i].layers) layout.bank_of_layer[layer] = int(i);
    }
    return layout;
}

}  // namespace moe
