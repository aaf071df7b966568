#include "bind/llama/plan/speed_json.h"

namespace moe {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Demand::Part, bytes, in_slots, at_hand, drive_rate, upload_rate,
                                                cpu_rate, for_cpu, batch_rate, overlaps, stage_room, reread)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Demand, parts, active, context, micro_batch, pass_tokens, token_s,
                                                token_context_s, experts_s, prompt_s, prompt_context_s, micro_batch_s,
                                                carried_s, shelved_tokens)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_ONLY_SERIALIZE(Speed, prompt_tokens, prompt_s, turn_s, token_s, conversation_s)

Json describe(const Demand& demand) {
    return demand;
}

Demand parse_demand(const Json& json) {
    return json;
}

Json describe(const Speed& speed) {
    return speed;
}

}  // namespace moe
