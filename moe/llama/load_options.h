// What a load is told beyond llama_model_params, whose layout is upstream's. They reach the loader by thread.
#pragma once

#include <map>
#include <set>

#include "base/settings.h"
#include "include/pymoe.h"

namespace moe {

struct LoadOptions {
    struct Planned {
        std::string path;
        bool resident;
        uint64_t tier_bytes, pinnable_bytes, reserve_bytes;
        std::map<ggml_backend_dev_t, double> shares = {};  // of each device's experts, in slots
        std::set<int> cpu_blocks = {};
    };

    std::optional<Settings> given;  // unset: the environment's
    std::exception_ptr refusal;     // why the variables that were given could not be parsed
    std::optional<llama_context_params> context;
    pymoe_server* server = nullptr;
    std::optional<Planned> planned;  // for the next load of that path
    const Settings* real = nullptr;  // for a dry load: those that the machines split the layers by
    bool is_draft = false;
    std::function<bool(int block)> on_cpu;  // for a dry load: whose experts leave their layer's GPU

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
