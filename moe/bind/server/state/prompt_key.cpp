#include "bind/server/state/prompt_key.h"

#include <cinttypes>

#include "bind/llama/calls.h"
#include "build-info.h"
#include "conversations/store/prompt_file.h"
#include "platform/platform.h"

namespace moe {
namespace {

std::string describe_file(const std::string& path) {
    return "file " + stamp_file(path) + "\n";
}

std::vector<std::string> files_of(const common_params_model& model) {
    if (model.path.empty()) return {};
    std::vector<std::string> paths = model.get_paths();
    for (int shard = 1; const char* path = pymoe_shard_path(model.path.c_str(), shard); ++shard) paths.push_back(path);
    return paths;
}

std::string describe_model(const common_params_model& model) {
    std::string text;
    for (const std::string& path : files_of(model)) text += describe_file(path);
    return text;
}

std::string describe_override(const llama_model_kv_override& value) {
    switch (value.tag) {
        case LLAMA_KV_OVERRIDE_TYPE_INT:
            return format("%s=%" PRId64 "\n", value.key, value.val_i64);
        case LLAMA_KV_OVERRIDE_TYPE_FLOAT:
            return format("%s=%a\n", value.key, value.val_f64);
        case LLAMA_KV_OVERRIDE_TYPE_BOOL:
            return format("%s=%d\n", value.key, value.val_bool);
        default:
            return format("%s=%s\n", value.key, value.val_str);
    }
}

bool has_window(const llama_context* context) {
    return context && llama_model_n_swa(llama_get_model(context)) > 0;
}

}  // namespace

NotedModel noted_model(const common_params& params) {
    Environment& environment = system_environment();
    return {environment.cache_folder() + "/prompt-models",
            params.model_alias.empty() ? "" : *params.model_alias.begin(), environment.absolute(params.model.path)};
}

std::string identify_files(const common_params& params) {
    std::string text;
    const auto add = [&](const std::string& path) {
        text += describe_file(path) + std::to_string(system_environment().status(path).value_or(FileStatus()).inode);
    };
    for (const common_params_model* model : {&params.model, &params.speculative.draft.mparams, &params.mmproj}) {
        for (const std::string& path : files_of(*model)) add(path);
    }
    for (const auto& vector : params.control_vectors) add(vector.fname);
    for (const auto& adapter : params.lora_adapters) add(adapter.path);
    return text;
}

PromptKey::PromptKey(const common_params& params, const llama_context& target, const llama_context* draft) {
    // Each revision mends a loss of a window's cells: in a long batch, and then at a draft or a parked full cache.
    if (has_window(&target) || has_window(draft)) revision_ = "window 2\n";
    if (has_window(&target) && (draft || params.swa_full)) revision_ = "window 3\n";
    common_ = format("%s\n", llama_build_info()) + describe_model(params.model) + describe_computation(target) +
              format("kv %d %d %d\n", params.cache_type_k, params.cache_type_v, params.swa_full);
    if (draft) {
        const auto& drafting = params.speculative.draft;
        common_ += describe_model(drafting.mparams) + describe_computation(*draft) +
                   format("kv %d %d\n", drafting.cache_type_k, drafting.cache_type_v);
        for (const auto type : params.speculative.types) common_ += format("draft %d\n", int(type));
    }
    if (!params.mmproj.path.empty()) {
        common_ += describe_file(params.mmproj.path) +
                   format("projector %d %s %d %d\n", params.mmproj_use_gpu,
                          params.mmproj_device ? ggml_backend_dev_name(params.mmproj_device) : "",
                          params.image_min_tokens, params.image_max_tokens);
    }
    for (const auto& value : params.kv_overrides) common_ += value.key[0] ? describe_override(value) : "";
    for (const auto& vector : params.control_vectors) {
        common_ +=
            describe_file(vector.fname) + format("control %a %d %d\n", vector.strength,
                                                 params.control_vector_layer_start, params.control_vector_layer_end);
    }
    for (const auto& adapter : params.lora_adapters) adapter_files_[adapter.path] = describe_file(adapter.path);
}

std::string PromptKey::name(const Adapters& adapters, const std::string& owner) const {
    std::string text = common_ + revision_ + (owner.empty() ? "" : "owner " + owner + "\n");
    for (const auto& adapter : adapters) {
        if (adapter.scale != 0) text += adapter_files_.at(adapter.path) + format("scale %a\n", adapter.scale);
    }
    return format("%016" PRIx64, checksum(text));
}

}  // namespace moe
