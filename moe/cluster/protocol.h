// What a server and a worker tell each other. A message is a JSON object, and its "do" is one of these:
//
//   open     version, tensors     -> an Offer. Nothing else is served until both match the worker's
//   assign   tensors, top_k          the experts to stream. A tensor's handle is its place in that list
//   load     (a tensor)           -> loaded: whether the worker had that weight, and has read it into the tensor
//   router   block, names            for the predictor
//   start    kept_bytes           -> a Shape. The slots take what the server's buffers have left
//   begin    a batch, and its stage
//   keep, restore   (a tensor), place   what is live between two stages stays on the worker
//   end      report               -> capacity, and a report if asked
//   report                        -> report
//
// A reply is {"error": cause} instead if that fails. A failure that needs no reply ends the connection.
#pragma once

#include "engine/base/json.h"
#include "engine/cache/policy/policy.h"
#include "engine/io/index.h"
#include "engine/plan/machine.h"
#include "engine/predict/router_names.h"

namespace moe {

struct Offer {
    std::string device;
    Capacity capacity;
    uint64_t free_bytes = 0;
    double memory_rate = 0, compute_rate = 0;
    std::vector<int> blocks;  // whose experts it has
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Capacity, bytes, share, drive_rate)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Offer, device, capacity, free_bytes, memory_rate, compute_rate, blocks)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shape, experts, top_k, bank_of_layer, capacity)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RouterNames, weights, norm, bias, selection_bias, mixer_down, mixer_up, gating,
                                   groups, groups_used, epsilon, tapped, unnormed, normed_twice)

// Throws an Error for text that is not JSON, or is nested too deeply to be handled.
Json parse_message(std::string_view text);

// Each tensor's name, type and shape, with a hash of a piece of some. It does not depend on how a model is sharded.
Json fingerprint(Environment& environment, const ModelFiles& model);
// Throws an Error that says how they differ. `own` may lack shards.
void require_same_model(Environment& environment, const ModelFiles& own, const Json& fingerprint,
                        const std::function<std::string(int type)>& type_name);

// Throws for what cannot work across machines.
void require_shareable(const Settings& settings);

Json pack(const Report& report);
Report unpack_report(const Json& json);

}  // namespace moe
