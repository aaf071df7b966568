#include "bind/rpc/worker_experts.h"

#include "bind/llama/model_stream.h"
#include "bind/llama/plan/machines.h"
#include "engine/plan/plan.h"

namespace moe {
namespace {

constexpr uint64_t kProgramBytes = 192 * MiB, kDriverBytes = 256 * MiB;  // the first has the graphs that it keeps

}  // namespace

WorkerExperts::~WorkerExperts() {
    if (weights_) publish(weights_->report(), setup_.settings);
}

Offer WorkerExperts::offer(double expert_bytes, uint64_t buffer_bytes) {
    const bool on_cpu = is_cpu(setup_.device);
    if (buffer_bytes == 0)
        machine_ = describe_machine(on_cpu ? std::vector<ggml_backend_dev_t>() : std::vector{setup_.device});
    const ggml_device_traits traits = traits_of(setup_.device);
    Offer offer;
    offer.device = ggml_backend_dev_description(setup_.device);
    offer.capacity = capacity_of(setup_.device, 1, setup_.settings, expert_bytes);
    offer.free_bytes = machine_.usable_bytes + (traits.unified ? 0 : traits.free_bytes);
    offer.memory_rate = on_cpu ? machine_.rates.memory_rate : machine_.gpus.at(0).rates.memory_rate;
    offer.compute_rate = on_cpu ? setup_.threads * kThreadRate : machine_.gpus.at(0).rates.compute_rate;
    return offer;
}

StreamedWeights::Options WorkerExperts::size_slots(const Index& index, uint64_t buffer_bytes,
                                                   uint64_t other_bytes) const {
    StreamedWeights::Options options;
    Settings& settings = options.settings = setup_.settings;
    settings.device = lower(ggml_backend_dev_name(setup_.device));
    options.choice.gpus = {setup_.device};
    options.shard_names = setup_.shard_names;
    options.log = setup_.log;
    const bool on_cpu = is_cpu(setup_.device);
    options.available_ram =
        minus(machine_.usable_bytes + machine_.reserve_bytes, traits_of(setup_.device).unified ? buffer_bytes : 0);

    if (settings.slots->unit == Budget::Unit::Auto) {
        std::vector<ggml_backend_dev_t> devices;
        const Layout whole = lay_out(index, place_layers(index, options.choice, settings.device, devices),
                                     {Budget::Unit::Share, 1}, settings.per_layer);
        Footprint footprint;
        footprint.pools.resize(1 + !on_cpu);
        footprint.pools.back().dense = buffer_bytes;
        footprint.context = footprint.sequence_context = kShortContext;
        footprint.top_k = index.top_k;
        footprint.program_bytes = other_bytes + kProgramBytes + (on_cpu ? 0 : kDriverBytes);
        for (const Layer& layer : index.layers) {
            const uint64_t bytes = layer.experts * whole.bank(int(footprint.layers.size())).slot_bytes;
            footprint.layers.push_back(
                {!on_cpu, !on_cpu, layer.experts, bytes, true, kind_of(layer, settings.per_layer)});
        }
        Wishes wishes;
        wishes.most_tier_bytes = settings.ram_bytes.value_or(UINT64_MAX);
        const Trial usual{kShortContext, kUsualMicroBatch};
        const Plan plan =
            with_paying_tier(machine_, wishes, share_memory(machine_, wishes, usual, footprint, kUsualMicroBatch));
        require(plan.fit != Plan::Fit::No,
                "it has no memory left for experts: lower --ctx-size or --ubatch-size, or its --tensor-split");
        settings.slots = Budget{Budget::Unit::ByDevice};
        settings.ram_bytes = plan.tier_bytes;
        settings.reserve_bytes = machine_.reserve_bytes;
        options.pinnable = plan.pinnable_bytes;
        options.choice.shares[setup_.device] = plan.pools.back().share;
    }
    return options;
}

Streamer& WorkerExperts::start(const Index& index, const std::vector<TensorEntry>& by_handle, uint64_t buffer_bytes,
                               uint64_t other_bytes) {
    context_.reset(ggml_init({(by_handle.size() + 1) * ggml_tensor_overhead(), nullptr, true}));
    by_handle_.clear();
    StreamedWeights::Placeholders placeholders;
    for (const TensorEntry& entry : by_handle) {
        ggml_tensor* tensor = ggml_new_tensor(context_.get(), ggml_type(entry.type), 3, entry.shape);
        by_handle_.push_back(placeholders[entry.name] = ggml_set_name(tensor, entry.name.c_str()));
    }
    weights_ = std::make_unique<StreamedWeights>(system_environment(), index, placeholders,
                                                 size_slots(index, buffer_bytes, other_bytes));
    describe_tables(*weights_, setup_.model);
    return *weights_->streamer();
}

void WorkerExperts::describe_router(int layer, const RouterNames& names) {
    moe::describe_router(*weights_, setup_.model, layer, names);
}

void WorkerExperts::begin_batch(Streamer::Batch batch) {
    weights_->begin_batch(std::move(batch));
    in_batch_ = true;
}

std::string WorkerExperts::end_batch() {
    in_batch_ = false;
    return weights_->end_batch();
}

// The weight that came with a matmul is only a handle, and gives way to this process's own placeholder.
void WorkerExperts::admit(ggml_cgraph* graph, bool fresh) {
    constexpr const char* kUnknown = "a graph names an unknown stream";
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        ggml_tensor* node = ggml_graph_node(graph, i);
        require(!(node->flags & (GGML_TENSOR_FLAG_STREAMED | kRemoteFlag)), kUnknown);
        for (ggml_tensor*& source : node->src) {
            if (!source || !(source->flags & (GGML_TENSOR_FLAG_STREAMED | kRemoteFlag))) continue;
            require(node->op == GGML_OP_MUL_MAT_ID && &source == node->src && in_batch_, kUnknown);
            if (!fresh) continue;
            const uint32_t handle = source->op_params[GGML_EXPERT_STREAM_AT];
            require((source->flags & kRemoteFlag) && handle < by_handle_.size(), kUnknown);
            ggml_tensor* own = by_handle_[handle];
            require(own->type == source->type && ggml_are_same_shape(own, source), kUnknown);
            source = own;
        }
    }
}

}  // namespace moe
