// What a load is told beyond llama_model_params, whose layout is upstream's. They reach the loader by thread.
#pragma once

#include "base/settings.h"
#include "include/pymoe.h"

namespace moe {

struct LoadOptions {
    std::optional<Settings> given;  // unset: the environment's
    std::exception_ptr refusal;     // why the variables that were given could not be parsed
    std::optional<llama_context_params> context;
    pymoe_server* server = nullptr;

    // Throws an Error.
    Settings settings() const {
        if (refusal) std::rethrow_exception(refusal);
        return given ? *given : parse_settings(process_variables());
    }
};

// Those of the calling thread's next loads.
inline LoadOptions& load_options() {
    thread_local LoadOptions options;
    return options;
}

}  // namespace moe
