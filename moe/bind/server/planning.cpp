#include "bind/server/planning.h"

#include <algorithm>
#include <iostream>

#include "bind/llama/calls.h"
#include "engine/base/settings.h"
#include "json.h"
#include "log.h"
#include "mtmd.h"
#include "platform/platform.h"
#include "speculative.h"

namespace moe {
namespace {

constexpr int32_t kOpen = INT32_MAX - 7;

Intent intent_from(const Variables& variables) {
    const auto value = [&](const char* name) { return std::string(variables(name) ? variables(name) : ""); };
    return {value("PYMOE_PLAN"), value("PYMOE_PLAN_MEMORY")};
}

Load load_of(common_params& params) {
    return {params.model.get_paths(), common_model_params_to_llama(params), common_context_params_to_llama(params)};
}

uint64_t projector_bytes(const common_params& params) {
    mtmd_context_params wanted = mtmd_context_params_default();
    wanted.use_gpu = params.mmproj_use_gpu;
    wanted.device = params.mmproj_device;
    wanted.flash_attn_type = params.flash_attn_type;
    wanted.image_min_tokens = params.image_min_tokens;
    wanted.image_max_tokens = params.image_max_tokens;
    wanted.batch_max_tokens = params.mtmd_batch_max_tokens;
    uint64_t bytes = 0;
    for (const auto& [device, size] : mtmd_get_memory_usage(params.mmproj.path.c_str(), wanted).backend_mem_usage)
        bytes += size;
    if (!bytes) throw Error("cannot load the projector " + params.mmproj.path);
    return bytes;
}

// The RAM that the prompt cache gives up goes to the slots.
void prefer_store(common_params& params, const Settings& settings) {
    if (!settings.prompt_store_bytes) return;
    if (system_environment().cache_folder().empty())
        throw Error("ONEBIT_MOE_PROMPT_STORE needs a folder: set HOME or XDG_CACHE_HOME");
    if (params.cache_ram_explicit) return;
    params.cache_ram_mib = 0;
    params.cache_idle_slots = false;
}

LoadPlan plan(common_params& params, const Settings& settings) {
    const Intent& intent = *params.moe;
    limit_outputs(params);
    LoadRequest request{load_of(params)};
    const auto& kinds = params.speculative.types;
    const bool mtp = std::count(kinds.begin(), kinds.end(), COMMON_SPECULATIVE_TYPE_DRAFT_MTP);
    common_params drafting = common_base_params_to_speculative(params);
    if (mtp || params.speculative.has_dft()) {
        request.draft = load_of(drafting);
        if (!params.speculative.has_dft()) request.draft->paths.clear();
        if (mtp) request.draft->context.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    }
    request.server.prompt_cache_mib = params.cache_ram_mib;
    request.server.prompt_cache_chosen = params.cache_ram_explicit;
    request.server.checkpoints = params.n_ctx_checkpoints;
    request.server.checkpoints_chosen = params.n_ctx_checkpoints != common_params().n_ctx_checkpoints;
    request.server.projector_bytes = params.mmproj.path.empty() ? 0 : projector_bytes(params);
    request.projector_on_gpu = params.mmproj_use_gpu;
    request.prompt_store = settings.prompt_store_bytes;

    const bool context_is_open = params.n_ctx == 0 && uint32_t(params.fit_params_min_ctx) != UINT32_MAX;
    request.choose_tier = !intent.plan.empty();
    request.choose_context = context_is_open && !intent.plan.empty();
    request.choose_batch = intent.batch_is_open && !params.embedding;
    request.choose_micro_batch = intent.micro_batch_is_open && !params.embedding;
    request.choose_layers = params.fit_params && params.n_gpu_layers == common_params().n_gpu_layers;
    request.pretend = intent.plan == "pretend";
    if (!intent.plan_memory.empty()) request.memory = std::stoull(intent.plan_memory);
    const LoadPlan planned = plan_load(request, settings);
    if (planned.fits || !context_is_open || request.choose_context || !params.fit_params) return planned;
    request.choose_context = true;  // as upstream's --fit would
    return plan_load(request, settings);
}

}  // namespace

bool parse_arguments(common_params& params, const std::function<bool()>& parse) {
    const std::shared_ptr<Intent> intent = params.moe = std::make_shared<Intent>(intent_from(process_variables()));
    if (intent->plan.empty()) return parse();
    const int32_t batch = std::exchange(params.n_batch, kOpen), micro_batch = std::exchange(params.n_ubatch, kOpen);
    const bool parsed = parse();
    if ((intent->micro_batch_is_open = params.n_ubatch == kOpen)) params.n_ubatch = micro_batch;
    if ((intent->batch_is_open = params.n_batch == kOpen)) params.n_batch = std::max(batch, params.n_ubatch);
    return parsed;
}

bool may_lose_workers() {
    return ggml_backend_dev_by_name("RPC0");
}

void plan_server(common_params& params, const Settings& settings, const Log& on_failure) {
    // llama-cli starts a server with parameters that it has parsed itself.
    if (!params.moe) params.moe = std::make_shared<Intent>(intent_from(process_variables()));
    Intent& intent = *params.moe;
    LoadOptions options;
    options.settings = settings;
    options.warms_up = true;
    options.on_failure = on_failure;
    intent.target = intent.draft = options;
    prefer_store(params, settings);
    if (may_lose_workers()) params.fit_params = false;  // it would split the layers by what is free at the moment
    const bool automatic = settings.slots && settings.slots->unit == Budget::Unit::Auto;
    if (!automatic && !(settings.slots && intent.plan == "choose")) return;
    const LoadPlan planned = plan(params, settings);
    if (planned.has_experts && automatic) {
        for (const std::string& line : planned.lines) LOG_WRN("moe-stream: %s\n", line.c_str());
        if (!planned.fits) throw Error(kNoMemoryLeft);
        intent.target->planned = planned.load;
        params.fit_params = false;
        params.n_gpu_layers = planned.gpu_layers.value_or(params.n_gpu_layers);
        params.cache_ram_mib = planned.prompt_cache_mib;
        params.n_ctx_checkpoints = planned.checkpoints;
    }
    if (!planned.has_experts && intent.plan.empty()) return;
    params.n_ctx = int32_t(planned.context);
    params.n_batch = int32_t(planned.batch);
    params.n_ubatch = int32_t(planned.micro_batch);
    intent.batch_is_open = intent.micro_batch_is_open = false;  // for the load after a sleep
}

std::optional<int> print_plan(common_params params, common_models_handler& downloads, bool is_router) try {
    if (!params.moe || (params.moe->plan != "print" && params.moe->plan != "pretend")) return {};
    common_json printed = common_json::object();
    if (!is_router) {
        common_models_handler_apply(downloads, params);
        const Settings settings = parse_settings(process_variables());
        prefer_store(params, settings);
        printed = common_json::parse(plan(params, settings).json);
        if (params.kv_unified_per_slot > 0)
            printed["context"] = std::min(printed.at("context").get<int>(), params.kv_unified_per_slot);
    }
    printed["server"] =
        common_json{{"model", params.model.path},
                    {"hosts", string_join(params.hostnames, ",")},
                    {"port", params.port},
                    {"prefix", params.api_prefix},
                    {"https", !params.ssl_file_cert.empty()},
                    {"has_key", !params.api_keys.empty()},
                    {"threads", params.cpuparams.n_threads},
                    {"plain_kv", params.cache_type_k == GGML_TYPE_F16 && params.cache_type_v == GGML_TYPE_F16}};
    std::cout << '\n' << printed.dump_safe() << std::endl;
    return 0;
} catch (const std::exception& error) {
    LOG_ERR("%s\n", error.what());
    return 2;
}

}  // namespace moe
