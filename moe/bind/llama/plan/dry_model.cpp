#include "bind/llama/plan/dry_model.h"

#include <algorithm>
#include <regex>
#include <utility>

#include "bind/ggml/twins.h"
#include "bind/llama/growing_cells.h"
#include "bind/llama/memory_parts.h"
#include "bind/llama/pass/one_pass.h"
#include "llama-ext.h"
#include "llama-model.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr uint64_t kProgramBytes = 48 * MiB;        // code, stacks and the HTTP server
constexpr uint64_t kBytesPerVocabularyEntry = 600;  // the tokenizer's tables, logits and samplers
constexpr uint64_t kDriverBytes = 256 * MiB;
constexpr uint64_t kCopiesOfHiddenStates = 6;  // that upstream makes of what it feeds to an MTP head
const std::list<Workers::Worker> kNoWorkers;

// A draft has no settings.
llama_model_ptr load_dry(const Load& what, const Trial& trial, const Settings* settings) {
    llama_model_params params = what.model;
    params.no_alloc = true;
    params.load_mode = LLAMA_LOAD_MODE_NONE;
    params.progress_callback = nullptr;
    params.n_gpu_layers = trial.gpu_layers.value_or(params.n_gpu_layers);
    LoadOptions options;
    options.settings.slots = Budget{Budget::Unit::Share, 1};
    options.settings.device = trial.experts_on_cpu ? "cpu" : settings ? settings->device : "";
    options.real = settings;
    options.is_draft = !settings;
    // Upstream takes the first pattern that matches.
    options.on_cpu = [overrides = params.tensor_buft_overrides](int block) {
        for (auto* each = overrides; each && each->pattern; ++each) {
            if (std::regex_search(format("blk.%d.ffn_down_exps.weight", block), std::regex(each->pattern)))
                return ggml_backend_buft_is_host(each->buft);
        }
        return false;
    };
    llama_model_ptr model(load_model(what.paths, params, options));
    if (!model && !system_environment().exists(what.paths[0]))
        throw Error("cannot open " + what.paths[0] + ": No such file or directory");
    if (!model) throw Error("cannot load " + what.paths[0] + " with these settings");
    return model;
}

llama_context_ptr open(llama_model& model, const llama_context_params& params) {
    llama_context_ptr context(llama_init_from_model(&model, params));
    if (!context) throw Error("cannot make a context with these settings");
    return context;
}

}  // namespace

DryModel::DryModel(LoadRequest request, const Settings& settings)
    : request_(std::move(request)),
      settings_(settings),
      devices_{ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)} {
    for (const llama_device& each : model().devices) devices_.push_back(each.dev);
}

llama_model* DryModel::load(const Trial& trial) {
    const std::pair key(trial.gpu_layers, trial.experts_on_cpu);
    const auto found =
        std::find_if(models_.begin(), models_.end(), [&](const auto& each) { return each.first == key; });
    if (found != models_.end()) return found->second.get();
    if (models_.size() > 2) models_.pop_back();
    return models_.emplace_back(key, load_dry(request_.target, trial, &settings_)).second.get();
}

int DryModel::pool_of(ggml_backend_dev_t device) const {
    return int(std::find(devices_.begin(), devices_.end(), device) - devices_.begin()) % devices_.size();
}

int DryModel::pool_of(ggml_backend_buffer_type_t type) const {
    return ggml_backend_buft_is_host(type) ? kHostPool : pool_of(ggml_backend_buft_get_device(type));
}

int DryModel::first_gpu() const {
    return int(std::find_if_not(devices_.begin() + 1, devices_.end(), is_remote) - devices_.begin()) % devices_.size();
}

Footprint DryModel::measure(const Trial& trial) {
    const std::tuple key(trial.context, trial.micro_batch, trial.gpu_layers, trial.experts_on_cpu);
    if (measured_.count(key)) return measured_.at(key);
    llama_model& model = *load(trial);
    llama_context_params params = request_.target.context;
    params.n_ctx = trial.context;
    params.n_ubatch = trial.micro_batch;
    params.n_batch = std::max(params.n_batch, trial.micro_batch);
    const llama_context_ptr context = open(model, params);

    Footprint footprint;
    footprint.pools.resize(devices_.size());
    footprint.blocks = int(model.layers.size()) + 1;
    footprint.context = llama_n_ctx(context.get());
    footprint.sequence_context = std::min<uint32_t>(llama_n_ctx_seq(context.get()), llama_model_n_ctx_train(&model));
    footprint.sequences = llama_n_seq_max(context.get());
    footprint.checkpoint_bytes = request_.server.checkpoints > 0 || request_.prompt_store ? checkpoint_bytes(model) : 0;
    footprint.program_bytes =
        kProgramBytes + kBytesPerVocabularyEntry * model.vocab.n_tokens() +
        (model.devices.empty() ? 0 : kDriverBytes + uint64_t(settings_.reads_in_flight) * settings_.chunk_bytes);
    for (const auto& [type, sizes] : llama_get_memory_breakdown(context.get())) {
        Footprint::Pool& pool = footprint.pools[pool_of(type)];
        pool = {pool.dense + sizes.model, pool.kv + sizes.context, pool.compute + sizes.compute};
    }
    for (const auto& [type, bytes] : growing_bytes(context->get_memory()))
        footprint.pools[pool_of(type)].growing += bytes;
    footprint.pools[request_.projector_on_gpu ? first_gpu() : kHostPool].companions = request_.server.projector_bytes;
    add_draft(model, *context, footprint);
    add_work(model, footprint);

    if (const ModelStream* stream = model.moe_stream.get()) {
        const StreamedWeights& weights = *stream->weights;
        for (const Bank& bank : weights.layout().banks)
            footprint.pools[pool_of(weights.device_of(bank))].dense -= bank.slots * bank.slot_bytes;
        for (const Layer& layer : weights.index().layers) {
            const Bank& bank = weights.layout().bank(int(footprint.layers.size()));
            footprint.layers.push_back({pool_of(weights.device_of(bank)), pool_of(model.dev_layer(layer.block)),
                                        layer.experts, layer.experts * bank.slot_bytes, has_twin_types(layer),
                                        kind_of(layer, settings_.per_layer)});
        }
        for (const Workers::Worker& worker : stream->workers ? stream->workers->all() : kNoWorkers) {
            const int pool = pool_of(worker.link.device);
            for (const Layer& layer : worker.index->layers)
                footprint.layers.push_back({pool, pool, layer.experts, layer.experts * layer.expert_bytes(), true,
                                            kind_of(layer, settings_.per_layer)});
        }
        footprint.top_k = weights.index().top_k;
        const uint64_t values = uint64_t(trial.micro_batch) * footprint.top_k * model.hparams.n_embd;
        for (ggml_backend_dev_t device : weights.devices()) {
            if (is_cpu(device)) continue;
            footprint.pools[pool_of(device)].compute += scratch_beyond_least(values);
        }
        for (const Layer& layer : weights.index().layers)
            footprint.program_bytes +=
                settings_.prefetch ? Predictor::bytes_for(model.hparams.n_embd, layer.experts) : 0;
        if (settings_.one_pass != OnePassMode::Off && can_rewind(context->get_memory())) {
            footprint.kept_per_token = kept_bytes_per_token(*context);
            footprint.live_per_token = live_bytes_per_token(*context);
        }
    }
    return measured_[key] = footprint;
}

void DryModel::add_work(const llama_model& model, Footprint& footprint) const {
    const llama_hparams& hparams = model.hparams;
    for (uint32_t layer = 0; layer < std::min<size_t>(hparams.n_layer_all, model.layers.size()); ++layer) {
        if (hparams.is_recr(layer) || hparams.is_swa(layer)) continue;
        footprint.pools[pool_of(model.dev_layer(layer))].attention +=
            2.0 * hparams.n_head(layer) * (hparams.n_embd_head_k(layer) + hparams.n_embd_head_v(layer));
    }
    for (const ggml_tensor* table : {model.tok_embd, model.per_layer_tok_embd}) {
        const bool is_loaded = table && !(model.moe_stream && model.moe_stream->table && table != model.tok_embd);
        if (is_loaded && table != model.output) footprint.pools[kHostPool].looked_up += ggml_nbytes(table);
    }
}

// Whatever the architecture, that is the part of a context's memory that does not grow with its length.
uint64_t DryModel::checkpoint_bytes(llama_model& model) {
    const uint32_t window = request_.target.context.swa_full ? 0 : model.hparams.n_swa;
    if (!window && !llama_model_is_hybrid(&model) && !llama_model_is_recurrent(&model)) return 0;
    const auto memory_for = [&](uint32_t tokens) {
        llama_context_params single = request_.target.context;
        single.n_ctx = tokens;
        single.n_batch = single.n_ubatch = 32;
        single.n_seq_max = 1;
        single.n_rs_seq = 0;
        uint64_t bytes = 0;
        for (const auto& entry : llama_get_memory_breakdown(open(model, single).get())) bytes += entry.second.context;
        return bytes;
    };
    const uint32_t past_window = uint32_t(round_up(window + 1024, 1024));
    if (!checkpoint_bytes_) checkpoint_bytes_ = minus(2 * memory_for(past_window), memory_for(2 * past_window));
    return *checkpoint_bytes_;
}

void DryModel::add_draft(llama_model& target, llama_context& context, Footprint& footprint) {
    if (!request_.draft) return;
    if (!draft_ && !request_.draft->paths.empty()) draft_ = load_dry(*request_.draft, {}, nullptr);
    llama_context_params params = request_.draft->context;
    params.n_ctx = llama_n_ctx(&context);
    params.n_batch = params.n_ubatch = llama_n_ubatch(&context);
    params.n_rs_seq = 0;
    params.ctx_other = &context;
    for (const auto& [type, sizes] : llama_get_memory_breakdown(open(draft_ ? *draft_ : target, params).get()))
        footprint.pools[pool_of(type)].companions += (draft_ ? sizes.model : 0) + sizes.context + sizes.compute;
    if (params.ctx_type != LLAMA_CONTEXT_TYPE_MTP) return;
    const uint64_t row = footprint.hidden_per_token = target.hparams.n_embd_out() * sizeof(float);
    footprint.pools[kHostPool].companions += kCopiesOfHiddenStates * std::max(params.n_ubatch, kUsualMicroBatch) * row;
    if (const int pool = pool_of(target.dev_output())) footprint.pools[pool].companions += kSmallestBatch * row;
}

}  // namespace moe
