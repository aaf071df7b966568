#include "bind/llama/calls.h"
#include "bind/llama/model_stream.h"
#include "llama-context.h"
#include "llama-model.h"

namespace moe {
namespace {

std::string describe_device(ggml_backend_dev_t device) {
    return format("%s %s\n", ggml_backend_dev_name(device), ggml_backend_dev_description(device));
}

}  // namespace

std::string describe_computation(const llama_context& context) {
    const llama_cparams& c = context.get_cparams();
    const llama_model& model = context.get_model();
    const bool long_rope = !model.layers.empty() && model.layers[0].rope_long && c.n_ctx_seq > c.n_ctx_orig_yarn;
    std::string text =
        moe::format("rope %d %a %a %u %a %a %a %a %d\n", c.rope_scaling_type, c.rope_freq_base, c.rope_freq_scale,
                    c.n_ctx_orig_yarn, c.yarn_ext_factor, c.yarn_attn_factor, c.yarn_beta_fast, c.yarn_beta_slow,
                    long_rope) +
        moe::format("attention %d %d %d %d\n", c.causal_attn, c.flash_attn, c.offload_kqv, c.op_offload) +
        describe_device(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    for (const llama_device& each : model.devices) text += describe_device(each.dev);
    if (hook::has_workers(model)) {
        for (const Workers::Worker& worker : model.moe_stream->workers->all()) text += worker.offer.device + "\n";
    }
    std::map<std::string, std::string> places;
    for (const auto& [name, tensor] : model.tensors_by_name) {
        // Mapped, pinned and plain memory compute alike.
        if (tensor->buffer && !ggml_backend_buffer_is_host(tensor->buffer))
            places[name] = ggml_backend_buffer_name(tensor->buffer);
    }
    for (const auto& [name, place] : places) text += name + " " + place + "\n";
    if (model.moe_stream && model.moe_stream->options.settings.subst > 0) {
        const Settings& settings = model.moe_stream->options.settings;
        text += format("substitution %a %d\n", settings.subst, int(settings.subst_rule));
    }
    return text;
}

}  // namespace moe
