// Finding a router's models.
#include "bind/server/router/hooks.h"
#include "platform/platform.h"
#include "server-models.h"

namespace moe {

// By its text alone, so that no client has the router look at a path of its choosing.
std::optional<server_model_meta> model_at(server_models& router, const std::string& path) {
    if (path.empty()) return {};
    for (const auto& [name, instance] : router.mapping) {
        std::string file, repository, in_repository;
        instance.meta.preset.get_option("LLAMA_ARG_MODEL", file);
        instance.meta.preset.get_option("LLAMA_ARG_HF_FILE", in_repository);
        if (string_ends_with(path, ".gguf") && instance.meta.preset.get_option("LLAMA_ARG_HF_REPO", repository))
            file = common_download_resolve_path(repository, in_repository);
        if (!file.empty() && (path == file || path == system_environment().absolute(file))) return instance.meta;
    }
    return {};
}

std::string cause_of_failure(const server_model_meta& model) {
    const std::string cause = json_value(model.progress, "error", std::string());
    return ": " + (cause.empty() ? "the server's log has the cause" : cause);
}

std::optional<std::string> awaited_model(server_models& router, const json& request) {
    const std::optional<server_model_meta> model = router.get_meta(json_value(request, "model", std::string()));
    if (!model) return {};
    const std::lock_guard lock(router.mutex);
    return model->is_ready() && !router.stopping_models.count(model->name) ? std::nullopt : std::optional(model->name);
}

}  // namespace moe
