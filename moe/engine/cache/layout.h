// Turns a budget into banks of slots.
//
// A *slot* holds one expert's parts. A *bank* is a run of equal slots on one device, shared by
// layers of one size class. Slots are numbered across all banks. A *binding* is as many of a bank's slots as its
// device takes for one tensor.
#pragma once

#include "engine/base/settings.h"
#include "engine/cache/policy/policy.h"
#include "engine/io/index.h"

namespace moe {

// Where one layer's experts are to be computed.
struct Placement {
    int device = 0;
    bool host = true;
    double share = 0;  // of the device's experts, under Budget::Unit::ByDevice
    // From the device's back end.
    uint64_t max_tensor_bytes = UINT64_MAX, max_tensor_weights = UINT64_MAX;
    uint64_t binding_alignment = 1;  // of a weight's start
    double idle_share = 0;           // of its experts besides, in memory that others may claim
};

// All that a layout needs to know of a layer. The planner has these without an index.
struct LayerSlots {
    Placement placement;
    int experts = 0;
    int kind = 0;  // layers of one kind share a bank
    uint64_t slot_bytes = 0;
    int binding_slots = kMaxExperts;  // at most
};

inline int kind_of(const Layer& layer, bool per_layer) {
    return per_layer ? layer.block : layer.size_class;
}

struct Bank {
    std::vector<int> layers;
    Placement placement;
    int experts = 0, layer_experts = 0;  // of all its layers, and of one
    int binding_slots = 0;               // in each binding but the last
    int first_slot = 0;
    int slots = 0;
    uint64_t slot_bytes = 0;
    int idle_slots = 0;  // the last of its slots, which have memory only while its owners leave it idle

    int bindings() const { return (slots + binding_slots - 1) / binding_slots; }
    int sure_slots() const { return slots - idle_slots; }
    // That it has at any time, even while a pass keeps things in others. A back end may count on these.
    int fewest_slots(const Index& index) const;
};

struct Layout {
    std::vector<Bank> banks;
    std::vector<int> bank_of_layer;

    int bindings() const;
    int slots() const;
    uint64_t bytes() const;
    uint64_t sure_bytes() const;
    const Bank& bank(int layer) const { return banks[bank_of_layer[layer]]; }
    Shape shape(int top_k) const;
    Shape shape(const Index& index) const { return shape(index.top_k); }
};

// Every bank gets the same share of its experts, or its device's, and at least one slot.
// A budget that is too small for that throws, naming the smallest that works.
Layout lay_out(const std::vector<LayerSlots>& layers, Budget budget);
Layout lay_out(const Index& index, const std::vector<Placement>& placements, Budget budget, bool per_layer);

// Throws, naming a budget that fits, if the slots need more of some memory than it has.
void require_room(const Layout& layout, uint64_t needed, uint64_t available, const char* memory);

}  // namespace moe
