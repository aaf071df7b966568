#include "llama/dry_model.h"

#include <algorithm>
#include <utility>

#include "llama-ext.h"
#include "llama-model.h"
#include "llama/header.h"
#include "llama/load_options.h"

namespace moe {
namespace {

constexpr uint32_t kAssumedContext = 32768;

}  // namespace

DryModel::DryModel(const std::vector<std::string>& paths, const llama_model_params& params, const std::string& device,
                   const std::optional<llama_context_params>& context)
    : params_(params), device_(device), wanted_(context.value_or(llama_context_default_params())) {
    params_.no_alloc = true;
    params_.load_mode = LLAMA_LOAD_MODE_NONE;
    model_ = load(paths);
    if (model_ && !context) wanted_.n_ctx = std::min<uint32_t>(kAssumedContext, llama_model_n_ctx_train(model_.get()));
    if (model_) context_.reset(llama_init_from_model(model_.get(), wanted_));
    if (!context_) throw Error("cannot measure the memory that " + paths[0] + " needs");
}

llama_model_ptr DryModel::load(const std::vector<std::string>& paths) const {
    Settings settings;
    settings.slots = Budget{Budget::Unit::Share, 1};
    settings.device = device_;
    const LoadOptions outer = std::exchange(load_options(), {settings, nullptr, {}, nullptr});
    std::vector<const char*> names;
    for (const std::string& path : paths) names.push_back(path.c_str());
    llama_model_ptr model(llama_model_load_from_splits(names.data(), names.size(), params_));
    load_options() = outer;
    return model;
}

// Whatever the architecture, that is the part of a context's memory that does not grow with its length.
uint64_t DryModel::checkpoint_bytes() const {
    const uint32_t window = wanted_.swa_full ? 0 : model_->hparams.n_swa;
    if (!window && !llama_model_is_hybrid(model_.get()) && !llama_model_is_recurrent(model_.get())) return 0;
    const auto memory_for = [&](uint32_t tokens) {
        llama_context_params single = wanted_;
        single.n_ctx = tokens;
        single.n_batch = single.n_ubatch = 32;
        single.n_seq_max = 1;
        single.n_rs_seq = 0;
        const llama_context_ptr context(llama_init_from_model(model_.get(), single));
        if (!context) throw Error("cannot measure the memory that context checkpoints need: give --ctx-checkpoints 0");
        uint64_t bytes = 0;
        for (const auto& entry : llama_get_memory_breakdown(context.get())) bytes += entry.second.context;
        return bytes;
    };
    const uint32_t past_window = uint32_t(round_up(window + 1024, 1024));
    return minus(2 * memory_for(past_window), memory_for(2 * past_window));
}

std::map<ggml_backend_buffer_type_t, uint64_t> DryModel::draft_bytes(const char* path, bool mtp) const {
    std::map<ggml_backend_buffer_type_t, uint64_t> bytes;
    const llama_model_ptr draft = path ? load(shard_paths(path)) : nullptr;
    if (path ? !draft : !mtp) return bytes;  // the server's own load reports a bad draft

    llama_context_params drafting = wanted_;
    drafting.n_ctx = llama_n_ctx(context_.get());
    drafting.n_rs_seq = 0;
    drafting.ctx_other = context_.get();
    drafting.type_k = drafting.type_v = GGML_TYPE_F16;
    if (mtp) drafting.ctx_type = LLAMA_CONTEXT_TYPE_MTP;
    if (const llama_context_ptr context{llama_init_from_model(draft ? draft.get() : model_.get(), drafting)}) {
        for (const auto& [type, sizes] : llama_get_memory_breakdown(context.get()))
            bytes[type] = sizes.context + sizes.compute;
    }
    if (draft) {
        for (const auto& [type, weights] : draft->memory_breakdown()) bytes[type] += weights;
    }
    return bytes;
}

}  // namespace moe
