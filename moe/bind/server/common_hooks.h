// What upstream's patched common/ calls.
#pragma once

#include "bind/llama/calls.h"
#include "bind/server/lifecycle/intent.h"
#include "common.h"

namespace moe {

inline llama_model* load_target(const common_params& params, const llama_model_params& model,
                                const llama_context_params& context) {
    return load_for_context(params.model.get_paths(), model, context,
                            params.moe && params.moe->target ? &*params.moe->target : nullptr);
}

inline llama_model* load_draft(const common_params& params, const llama_model_params& model,
                               const llama_context_params& context) {
    return load_for_context(params.speculative.draft.mparams.get_paths(), model, context,
                            params.moe && params.moe->draft ? &*params.moe->draft : nullptr);
}

class WarmUp {
public:
    explicit WarmUp(const llama_model* model) : model_(model) { begin_warm_up(model_); }
    ~WarmUp() { end_warm_up(model_); }

private:
    const llama_model* const model_;
};

}  // namespace moe
