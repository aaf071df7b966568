// An eviction policy. The live cache and the simulator drive the same ones, through Directory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "engine/base/policy_kind.h"

namespace moe {

// One expert of one layer.
using Key = int32_t;
constexpr Key kNoKey = -1;
using Pins = std::vector<uint8_t>;  // by key; not zero if pinned

// An expert can only take the slot of another in its own bank.
struct Shape {
    int experts = 0;
    int top_k = 0;
    std::vector<int> bank_of_layer;
    std::vector<int> capacity;     // by bank
    std::vector<int> places = {};  // in the RAM tier, likewise. Only a live shape has them

    int layers() const { return int(bank_of_layer.size()); }
    int keys() const { return layers() * experts; }
    Key key(int layer, int expert) const { return layer * experts + expert; }
    int layer_of(Key key) const { return key / experts; }
    int expert_of(Key key) const { return key % experts; }
    int keys_in(int bank) const { return experts * int(std::count(bank_of_layer.begin(), bank_of_layer.end(), bank)); }
    int bank_of(Key key) const { return bank_of_layer[layer_of(key)]; }
};

// One layer's route for one batch.
struct Visit {
    int layer = 0;
    const int32_t* ids = nullptr;  // [tokens][top_k]; negative for none
    int top_k = 0;
    int tokens = 0;
    bool prompt = false;

    // In one pass, a layer sees all of a batch's micro-batches before later layers see any.
    struct Pass {
        int opens;  // the batch's tokens, on its first visit
        int later;  // those that follow this visit's
    };
    std::optional<Pass> pass = {};
    bool cpu_helps = false;  // it can compute this card's experts, where they lie in the RAM tier
};

class Policy {
public:
    virtual ~Policy() = default;

    // A route is known. The calls below follow for its experts.
    virtual void visit(const Visit&) {}
    // A good moment for work that visit() has put off.
    virtual void catch_up() {}
    // A resident expert is used.
    virtual void use(Key key) = 0;
    // An expert becomes resident.
    virtual void admit(Key key) = 0;
    // Picks an unpinned resident in the bank of `incoming`, and forgets it. There is one.
    virtual Key evict(Key incoming, const Pins& pins) = 0;
    // Whether an expert that was just used is expected back so many times as soon as the one that evict() would pick.
    virtual bool would_outlive(Key, float, const Pins&) { return true; }
    // A resident goes without being picked.
    virtual void remove(Key key) = 0;

    // An expert's expected uses per token, for the saved hot set, and the same coming back from it.
    virtual float heat(Key) const { return 0; }
    virtual void restore_heat(Key, float) {}
};

// `future` is every visit that will be made, in order. Only the simulator has it.
std::unique_ptr<Policy> make_policy(const PolicyKind& kind, const Shape& shape,
                                    const std::vector<Visit>* future = nullptr);

using PolicyMaker = std::unique_ptr<Policy>(const Shape&);
PolicyMaker make_lru, make_slru, make_lfu, make_aging_lfu, make_lru2, make_arc, make_tinylfu, make_forecast;
std::unique_ptr<Policy> make_belady(const Shape& shape, const std::vector<Visit>& future);

}  // namespace moe
