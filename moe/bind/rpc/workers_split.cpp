// Giving the workers their layers.
#include "bind/rpc/workers.h"
#include "cluster/split.h"
#include "llama-model.h"

namespace moe {
namespace {

// A run is then a sixth of a machine's layers, so a quarter of its experts in slots can hold the next one.
constexpr int kUsualRuns = 6;

struct Sizes {
    double layer = 0, expert = 0;
    std::set<int> with_experts;
};

Sizes average_sizes(const ModelFiles& files, int layers) {
    Sizes sizes;
    double experts = 0;
    for (const auto& [name, tensor] : files.tensors) {
        sizes.layer += name.rfind("blk.", 0) == 0 ? double(tensor.bytes) / layers : 0;
        const std::optional<int> block = expert_block(name);
        sizes.expert += block ? tensor.bytes : 0;
        experts += block && sizes.with_experts.insert(*block).second ? tensor.shape[2] : 0;
    }
    sizes.expert /= experts;
    return sizes;
}

}  // namespace

void Workers::split(const llama_model& model, const llama_model_params& params, const ModelFiles& files,
                    const Settings& settings) {
    const int layers = int(model.hparams.n_layer_all), first = std::max(0, layers + 1 - int(model.n_gpu_layers()));
    const Sizes sizes = average_sizes(files, layers);
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);

    // Without a GPU, this machine's share is its CPU's, unless the user has named the devices.
    std::vector<ggml_backend_dev_t> machines;
    for (const llama_device& each : model.devices) machines.push_back(each.dev);
    const int gpus = int(machines.size() - workers_.size());
    if (gpus == 0) machines.push_back(cpu);
    std::vector<double> weights(machines.size());
    if (params.tensor_split)
        std::copy_n(params.tensor_split, std::min(machines.size(), llama_max_devices()), weights.begin());
    if (*std::min_element(weights.begin(), weights.end()) < 0) throw Error("--tensor-split takes no negative share");
    const bool given = *std::max_element(weights.begin(), weights.end()) > 0;
    if (gpus == 0 && !given && (params.devices || first > 0)) machines.pop_back();

    std::vector<const Worker*> workers;
    std::vector<Capacity> capacities;
    for (ggml_backend_dev_t device : machines) {
        const auto found = std::find_if(workers_.begin(), workers_.end(),
                                        [&](const Worker& each) { return each.link.device == device; });
        workers.push_back(found == workers_.end() ? nullptr : &*found);
        capacities.push_back(workers.back() ? found->offer.capacity
                                            : capacity_of(device, std::max(1, gpus), settings, sizes.expert));
    }
    const int count = std::max(0, layers - first);
    const std::vector<int> wanted = given ? count_layers(weights, count) : count_layers(capacities, count, sizes.layer);
    bool all_fit = !given;  // so that a given split is the same whatever the slots
    for (size_t i = 0; i < machines.size(); ++i) all_fit &= capacities[i].share_of(wanted[i] * sizes.layer) >= 1;
    const std::vector<int> owners =
        deal_layers(wanted, settings.runs.value_or(all_fit ? 1 : kUsualRuns), [&](int machine, int layer) {
            if (!workers[machine] || !sizes.with_experts.count(first + layer)) return true;
            const std::vector<int>& blocks = workers[machine]->offer.blocks;
            return std::count(blocks.begin(), blocks.end(), first + layer) > 0;
        });

    devices_.assign(layers + 1, cpu);
    for (int i = 0; i < count; ++i) devices_[first + i] = owners[i] < 0 ? cpu : machines[owners[i]];
    devices_[layers] = devices_[layers - 1];

    if (!std::count(machines.begin(), machines.end(), cpu)) machines.push_back(cpu);
    workers.resize(machines.size());
    for (size_t i = 0; i < machines.size(); ++i) {
        std::string runs;
        for (int layer = 0, end; layer < layers; layer = end) {
            for (end = layer; end < layers && devices_[end] == devices_[layer];) ++end;
            if (devices_[layer] != machines[i]) continue;
            runs +=
                (runs.empty() ? "" : ",") + (end - layer > 1 ? format("%d-%d", layer, end - 1) : format("%d", layer));
        }
        if (runs.empty() && !workers[i]) continue;
        description_ += std::string(description_.empty() ? "" : "; ") + ggml_backend_dev_name(machines[i]) +
                        (workers[i] ? " (" + workers[i]->link.address + ")" : "") +
                        (runs.empty() ? " has no layer" : " has layers " + runs);
    }
}

}  // namespace moe
