// A model and its context, loaded without allocating them, to see what memory they would take.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "llama-cpp.h"

namespace moe {

class DryModel {
public:
    // With a slot for every expert on `device`, and this context or else a usual one. Throws an Error.
    DryModel(const std::vector<std::string>& paths, const llama_model_params& params, const std::string& device,
             const std::optional<llama_context_params>& context);

    const llama_model& model() const { return *model_; }
    llama_context* context() const { return context_.get(); }

    // One sequence's recurrent state and sliding window, which the server copies into each checkpoint.
    uint64_t checkpoint_bytes() const;
    // What drafting takes, with the model at `path` if that is not null, or else with this one's MTP head.
    std::map<ggml_backend_buffer_type_t, uint64_t> draft_bytes(const char* path, bool mtp) const;

private:
    llama_model_ptr load(const std::vector<std::string>& paths) const;

    llama_model_params params_;
    const std::string device_;
    llama_context_params wanted_;
    llama_model_ptr model_;
    llama_context_ptr context_;
};

}  // namespace moe
