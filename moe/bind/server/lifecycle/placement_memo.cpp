#include "bind/server/lifecycle/placement_memo.h"

#include <cinttypes>

#include "bind/llama/calls.h"
#include "bind/server/json_fields.h"
#include "bind/server/lifecycle/intent.h"
#include "conversations/store/prompt_file.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr int kVersion = 1;

std::string hash_of(const std::string& text) {
    return format("%016" PRIx64, checksum(text));
}

std::string path_of(const common_params& params) {
    return system_environment().cache_folder() + "/placements/" + hash_of(stamp_file(params.model.path)) + ".json";
}

// Null if there is none, or it is damaged.
Json read_memo(const common_params& params) try {
    const SharedFile file = system_environment().open(path_of(params));
    return Json::parse(file->read(0, std::min(file->size(), MiB)));
} catch (const std::exception&) {
    return {};
}

}  // namespace

std::optional<Arrangement> earlier_arrangement(const common_params& params) {
    const Json memo = read_memo(params);
    if (field(memo, "version") != kVersion || !field(memo, "experts_on_cpu").is_boolean()) return {};
    Arrangement earlier{{}, memo.at("experts_on_cpu").get<bool>(), {}};
    if (field(memo, "gpu_layers").is_number()) earlier.gpu_layers = std::max(0, memo.at("gpu_layers").get<int>());
    for (const Json& pool : list(memo, "expert_pools"))
        earlier.expert_pools.push_back(pool.is_number() ? pool.get<int>() : kHostPool);
    return earlier;
}

void remember_placement(const common_params& params, const llama_context& context, const Log& log) try {
    Json memo = {{"version", kVersion}, {"computation", hash_of(describe_computation(context))}};
    if (const std::optional<Arrangement>& planned = params.moe->arrangement) {
        memo["gpu_layers"] = planned->gpu_layers ? Json(*planned->gpu_layers) : Json();
        memo["experts_on_cpu"] = planned->experts_on_cpu;
        memo["expert_pools"] = planned->expert_pools;
    }
    const Json before = read_memo(params);
    if (before == memo || (field(before, "version").is_number() && before.at("version").get<int>() > kVersion)) return;
    if (!text(before, "computation").empty() && before.at("computation") != memo.at("computation"))
        log("this load has other devices or attention settings than the model's last one, as when a card has less "
            "memory free, so the conversations that were stored then are recomputed");
    system_environment().replace(path_of(params), memo.dump());
} catch (const Error& error) {
    log(std::string("the next load may put this model's layers elsewhere, and so recompute its conversations: ") +
        error.what());
}

}  // namespace moe
