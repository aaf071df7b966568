// Upstream's llama.cpp, and the entry points that need its private loader.
#include "bind/api/caller.h"
#include "bind/llama/calls.h"
#include "bind/llama/hooks.h"

#include <llama.cpp>

llama_model* moe::load_model(const std::vector<std::string>& paths, const llama_model_params& params,
                             const LoadOptions& options) {
    std::vector<std::string> splits = paths.size() > 1 ? paths : std::vector<std::string>();
    return llama_model_load_from_file_impl(nullptr, nullptr, nullptr, paths.empty() ? "" : paths[0], splits, nullptr,
                                           params, &options);
}

llama_model* moe::load_for_context(const std::vector<std::string>& paths, const llama_model_params& model,
                                   const llama_context_params& context, const LoadOptions* given) try {
    LoadOptions options = given ? *given : callers_options();
    options.context = context;
    return load_model(paths, model, options);
} catch (const Error& error) {
    LLAMA_LOG_ERROR("error loading model: %s\n", error.what());
    return nullptr;
}
