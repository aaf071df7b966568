// The planner's terms: what a model takes, what the user has settled, and what comes of it.
#pragma once

#include <optional>

#include "engine/cache/layout.h"
#include "engine/plan/machine.h"
#include "engine/plan/speed.h"

namespace moe {

// A *pool* is the RAM, which is number 0, or a GPU's memory, in the machine's order.
constexpr int kHostPool = 0;
// Claude Code fails with 33,500 tokens, and needs room beyond its first prompt to be of use.
constexpr uint32_t kAgentContext = 65536, kShortContext = 32768, kShortestContext = 4096;
constexpr uint32_t kUsualMicroBatch = 512, kSmallestBatch = 2048;
constexpr uint64_t kCacheDivisor = 16;       // the prompt cache and the checkpoints may each take this part of RAM
constexpr int kFewestCheckpoints = 2;        // upstream makes two near the end of a prompt
constexpr uint64_t kKeptAlways = 128 * MiB;  // of a pass's RAM: a turn's needs no claim, and stays for the next

// One way to load a model.
struct Trial {
    uint32_t context = 0;  // of all sequences together
    uint32_t micro_batch = 0;
    std::optional<int> gpu_layers = {};  // unset: as the user's flags say
    bool experts_on_cpu = false;
    std::vector<int> expert_pools = {};  // if it is not empty, a card then takes only the layers that this gives it
};

// Which device computes what. Stored conversations are of use only as long as that stays.
struct Arrangement {
    std::optional<int> gpu_layers;
    bool experts_on_cpu = false;
    std::vector<int> expert_pools;  // by layer
};

// What that takes, by the model's headers.
struct Footprint {
    struct Pool {
        uint64_t dense = 0, kv = 0, compute = 0;
        uint64_t companions = 0;  // a draft model, an MTP context and a projector
        uint64_t looked_up = 0;   // the part of `dense` of which a token reads one row
        double attention = 0;     // operations for each token and each that it looks back at
        uint64_t growing = 0;     // the part of `kv` that needs memory only as far as the context is used

        uint64_t total() const { return dense + kv + compute + companions; }
    };
    struct Layer {
        int pool, dense_pool;  // of its experts, and of the rest of it
        int experts;
        uint64_t bytes;  // of slots for them all
        bool has_twin_types = true;
        int kind = 0;  // as in LayerSlots
    };

    std::vector<Pool> pools;
    std::vector<Layer> layers;  // those with routed experts
    int blocks = 0;             // all layers, with the output
    int top_k = 0;
    uint32_t context = 0, sequence_context = 0, sequences = 1;
    uint64_t checkpoint_bytes = 0;  // one, of one sequence
    uint64_t kept_per_token = 0;    // between the stages of one pass; 0 if it has none
    uint64_t live_per_token = 0;    // the part of that which moves at each cut
    uint64_t hidden_per_token = 0;  // of a batch, in RAM for an MTP head
    uint64_t program_bytes = 0;
};
using Measure = std::function<Footprint(const Trial&)>;

// What is unset is the planner's to choose.
struct Wishes {
    std::optional<uint32_t> context, batch, micro_batch;
    uint32_t longest_context = 0;  // for one request
    uint32_t contexts = 1;         // that the sequences divide the whole into
    bool may_move_layers = false, may_move_experts = false;
    std::optional<double> share;         // of the experts, in slots
    std::optional<Arrangement> earlier;  // kept, unless another is much faster
    uint64_t most_tier_bytes = 0;

    uint64_t prompt_cache_bytes = 0;  // at most, unless it is chosen
    int checkpoints = 0;              // the same, for each sequence
    bool prompt_cache_chosen = false, checkpoints_chosen = false, prompt_store = false;
    bool lends = false, lends_checkpoints = false;  // idle memory to the experts
};

struct Plan {
    enum class Fit { No, Cramped, Yes };  // the last: a prompt can take one pass
    struct Pool {
        double room = 0;  // that may be used
        uint64_t expert_bytes = 0;
        double share = 0;       // of those, in slots
        double used = 0;        // by everything
        double idle_share = 0;  // of the experts besides, in memory that the rest may claim

        uint64_t slot_bytes() const { return uint64_t(share * expert_bytes); }
    };

    Fit fit = Fit::No;
    Trial trial;
    Footprint footprint;  // with each layer where the plan puts it
    uint32_t batch = 0;
    std::vector<Pool> pools;
    Layout layout;             // the loader's, without idle slots. A bank's device is its pool
    std::vector<bool> reread;  // by layer: a long prompt reads its experts for every micro-batch
    bool resident = false;
    uint64_t kept_bytes = 0, tier_bytes = 0, pinnable_bytes = 0;
    uint64_t idle_ram = 0;         // of the pass and the checkpoints
    uint64_t idle_tier_bytes = 0;  // besides tier_bytes, out of that and the KV cache in RAM
    uint64_t spare_ram = 0;        // what a RAM tier could usefully take
    uint64_t prompt_cache_bytes = 0, store_bytes = 0, checkpoint_bytes = 0;
    int checkpoints = 0;
    Demand demand;
    double seconds = 0;       // for an agent's conversation, if the model routes as most do
    double context_cost = 1;  // that, against a context of kShortContext, if the planner has chosen a longer one

    Arrangement arrangement() const;
    int experts() const;
    int slots() const;
};

// Each is a pure function. planner.cpp tries loads, pools.cpp shares the memory out, tier.cpp trims the tier, and
// demand.cpp weighs the results.
Plan make_plan(const Machine& machine, const Wishes& wishes, const Measure& measure);
Plan share_memory(const Machine& machine, const Wishes& wishes, const Trial& trial, Footprint footprint,
                  uint32_t batch);
// The same plan, with only as large a tier as pays, unless the user has set its size.
Plan with_paying_tier(const Machine& machine, Wishes wishes, Plan plan);
Demand demand_of(const Machine& machine, const Plan& plan);

// Of this machine itself, or null.
const Gpu* first_gpu(const Machine& machine);
// What the GPU has left beside all but the experts. It may be negative.
double gpu_room(const Machine& machine, const Footprint& footprint, int pool);

}  // namespace moe
