// Measures what a load would take, by loading the model and its context without allocating them.
#pragma once

#include <map>

#include "bind/llama/calls.h"
#include "bind/llama/load_options.h"
#include "engine/plan/plan.h"
#include "llama-cpp.h"

namespace moe {

// Every call throws an Error.
class DryModel {
public:
    DryModel(LoadRequest request, const Settings& settings);

    // As the user's flags place it.
    const llama_model& model() { return *load({}); }
    // Those of the pools, from the CPU on.
    const std::vector<ggml_backend_dev_t>& devices() const { return devices_; }
    Footprint measure(const Trial& trial);

private:
    llama_model* load(const Trial& trial);
    int first_gpu() const;  // of this machine, or else the host's pool
    int pool_of(ggml_backend_dev_t device) const;
    int pool_of(ggml_backend_buffer_type_t type) const;
    uint64_t checkpoint_bytes(llama_model& model);
    void add_work(const llama_model& model, Footprint& footprint) const;
    void add_draft(llama_model& target, llama_context& context, Footprint& footprint);

    const LoadRequest request_;
    const Settings settings_;
    std::vector<ggml_backend_dev_t> devices_;
    // Each has a vocabulary, so only the first two and the last are kept.
    std::vector<std::pair<std::pair<std::optional<int>, bool>, llama_model_ptr>> models_;
    llama_model_ptr draft_;
    std::map<std::tuple<uint32_t, uint32_t, std::optional<int>, bool>, Footprint> measured_;
    std::optional<uint64_t> checkpoint_bytes_;
};

}  // namespace moe
