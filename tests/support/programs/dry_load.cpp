// Plans a model as `serve` does, loads it by that plan without its weights, and prints the plan and what the load has.
// Usage: ONEBIT_MOE_SLOTS=auto ONEBIT_MOE_MACHINE=NAME dry-load MODEL
#include <iostream>

#include "bind/ggml/pass/outline.h"
#include "bind/llama/calls.h"
#include "bind/llama/model_stream.h"
#include "engine/base/json.h"
#include "llama-context.h"
#include "llama-cpp.h"
#include "llama-model.h"

using namespace moe;

namespace {

Json describe(const ModelStream& stream, llama_context& context) {
    const Layout& layout = stream.weights->layout();
    Shape shape = layout.shape(stream.weights->index());
    const uint64_t tier_bytes = *stream.options.settings.ram_bytes - stream.options.settings.idle.most_in_tier;
    shape.places = count_places(layout, tier_bytes);
    Json slot_bytes = Json::object();
    int slots = 0;
    for (size_t i = 0; i < layout.banks.size(); ++i) {
        const Bank& bank = layout.banks[i];
        Json& bytes = slot_bytes[ggml_backend_dev_name(stream.weights->device_of(bank))];
        bytes = (bytes.is_null() ? 0 : bytes.get<uint64_t>()) + bank.sure_slots() * bank.slot_bytes;
        slots += shape.capacity[i] = bank.sure_slots();
    }
    std::vector<Stop> stops;
    const Outline outline(context.get_sched(), {});
    for (const auto& [block, cut] : outline.cuts())
        stops.push_back({stream.weights->index().layer_of_block(block), cut.node != nullptr});
    const Stages stages(shape, stops, 2, Stages::Cuts::ByRoutes);
    return {{"slots", slots},
            {"slot_bytes", slot_bytes},
            {"banks", layout.banks.size()},
            {"bindings", layout.bindings()},
            {"reread_layers", stages.possible() ? stages.cramped_layers() : shape.layers()}};
}

}  // namespace

int main(int, char** words) {
    llama_log_set([](ggml_log_level, const char*, void*) {}, nullptr);
    ggml_backend_load_all();
    LoadRequest request{{{words[1]}, llama_model_default_params(), llama_context_default_params()}};
    auto& [paths, model_params, context_params, pointees] = request.target;
    request.pretend = true;
    request.choose_context = request.choose_batch = request.choose_micro_batch = true;
    request.choose_layers = request.choose_tier = true;
    LoadOptions options;
    options.settings = parse_settings([](const std::string& name) { return getenv(name.c_str()); });
    const LoadPlan plan = plan_load(request, options.settings);

    Json result = {{"plan", Json::parse(plan.json)}, {"load", nullptr}};
    if (plan.fits && !plan.load->resident) {
        std::vector<ggml_backend_dev_t> gpus;
        for (const auto& [device, share] : plan.load->shares) {
            if (ggml_backend_dev_type(device) != GGML_BACKEND_DEVICE_TYPE_CPU) gpus.push_back(device);
        }
        gpus.push_back(nullptr);
        options.planned = plan.load;
        model_params.devices = gpus.data();
        model_params.no_alloc = true;
        model_params.load_mode = LLAMA_LOAD_MODE_NONE;
        model_params.n_gpu_layers = plan.gpu_layers.value_or(model_params.n_gpu_layers);
        context_params.n_ctx = plan.context;
        context_params.n_batch = plan.batch;
        context_params.n_ubatch = plan.micro_batch;
        const llama_model_ptr model(load_for_context(paths, model_params, context_params, &options));
        const llama_context_ptr context(llama_init_from_model(model.get(), context_params));
        result["load"] = describe(*model->moe_stream, *context);
    }
    std::cout << text_of(result) << "\n";
}
