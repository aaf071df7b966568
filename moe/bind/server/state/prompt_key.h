// What, besides its tokens, decides a prompt's state. Each key has its own folder in the store.
#pragma once

#include "common.h"
#include "conversations/store/model_notes.h"

namespace moe {

// Whose prompts a server with these parameters stores.
NotedModel noted_model(const common_params& params);

// Changes whenever a file that the server loads is changed or replaced.
std::string identify_files(const common_params& params);

class PromptKey {
public:
    using Adapters = std::vector<common_adapter_lora_info>;

    // It looks at the files now, which may be replaced while the server runs.
    PromptKey(const common_params& params, const llama_context& target, const llama_context* draft);

    // With these of the server's adapters, for the holder of one API key. The owner is empty without keys.
    std::string name(const Adapters& adapters, const std::string& owner) const;

private:
    std::string common_, revision_;
    std::map<std::string, std::string> adapter_files_;
};

}  // namespace moe
