#include <algorithm>
#include <regex>

#include "bind/api/caller.h"
#include "bind/llama/header.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/plan/budget.h"
#include "engine/io/unfinished.h"
#include "engine/os/pages.h"
#include "llama-impl.h"
#include "llama-model-loader.h"
#include "llama-model.h"
#include "platform/platform.h"

namespace moe::hook {
namespace {

// A draft is loaded after its target, so a first MoE model that ONEBIT_MOE_FILE does not name is a mistake.
bool is_named_file(const LoadOptions& options, const Shards& shards, const std::string& path, bool dry) {
    static std::atomic<bool> seen{false};  // like the environment, it is the process's
    const std::string& named = options.settings.file;
    const std::optional<FileStatus> wanted = system_environment().status(named);
    if (!wanted) throw Error("ONEBIT_MOE_FILE names " + named + ": No such file or directory");
    for (const SharedFile& shard : shards) {
        if (shard->facts().device == wanted->device && shard->facts().inode == wanted->inode) return seen = true;
    }
    if (dry || (seen && options.from_environment)) return false;
    throw Error("ONEBIT_MOE_FILE names " + named + ", another model than " + path + ": name that one, or unset it");
}

PlannedLoad take_plan(const llama_model_params& params, const std::string& path, const std::vector<std::string>& splits,
                      const LoadOptions& options) {
    if (options.planned) return *options.planned;
    if (path.empty()) throw Error("ONEBIT_MOE_SLOTS=auto needs the model's path: give a count, a share or a size");
    const LoadPlan plan =
        plan_load(expected_load(splits.empty() ? std::vector{path} : splits, params, options), options.settings);
    for (const std::string& line : plan.lines) log_line(line);
    if (!plan.fits) throw Error(kNoMemoryLeft);
    return plan.has_experts ? plan.load.value() : PlannedLoad{true, 0, 0, 0};
}

void follow(const PlannedLoad& plan, ModelStream& stream) {
    StreamedWeights::Options& options = stream.options;
    options.settings.slots = Budget{Budget::Unit::ByDevice};
    options.settings.ram_bytes = plan.tier_bytes + plan.idle.most_in_tier;
    options.settings.idle = plan.idle;
    options.choice.idle_shares = plan.idle_shares;
    options.settings.reserve_bytes = plan.reserve_bytes;
    options.pinnable = plan.pinnable_bytes;
    options.choice.shares = plan.shares;
    stream.on_cpu = [blocks = plan.cpu_blocks](int block) { return blocks.count(block); };
}

void note_overrides(const llama_model_tensor_buft_override* overrides, const ModelStream& stream) {
    for (; overrides && overrides->pattern; ++overrides) {
        const std::regex pattern(overrides->pattern);
        for (const auto& entry : stream.placeholders) {
            if (!std::regex_search(entry.first, pattern)) continue;
            return log_line(
                "-ot and --n-cpu-moe do not move streamed experts unless SLOTS is auto; ONEBIT_MOE_DEVICE does");
        }
    }
}

Shards shards_of(const llama_model_loader& loader, const std::string& path, const std::vector<std::string>& names) {
    Shards shards;
    for (const auto& file : loader.files) {
        const bool is_later = !shards.empty() && shards.size() < names.size();
        shards.push_back(share_file(file->file_id(), is_later ? names[shards.size()] : path));
    }
    return shards;
}

std::vector<TensorEntry> tensors_of(const llama_model_loader& loader) {
    std::vector<TensorEntry> tensors;
    for (const auto& [name, weight] : loader.weights_map) {
        const ggml_tensor* t = weight.tensor;
        tensors.push_back({name, t->type, {t->ne[0], t->ne[1], t->ne[2]}, ggml_nbytes(t), weight.idx, weight.offs});
    }
    return tensors;
}

}  // namespace

LoadOptions begin_load(const LoadOptions* given, const std::string& path, const std::vector<std::string>& splits) {
    LoadOptions options = given ? *given : callers_options();
    const bool usual_names = splits.empty() || splits == shard_paths(path);
    if (!path.empty() && usual_names && options.settings.slots) read_header(path);
    return options;
}

void open(llama_model& model, llama_model_loader& loader, const llama_model_params& params, const std::string& path,
          const std::vector<std::string>& splits, const LoadOptions& given) {
    Settings settings = given.settings;
    if (loader.files.empty()) return;
    const std::vector<std::string> names = splits.empty() ? shard_paths(path) : splits;
    Shards shards = shards_of(loader, path, names);
    const std::vector<TensorEntry> tensors = tensors_of(loader);
    if (!loader.no_alloc) require_finished(system_environment(), shards, tensors);
    const auto is_expert = [](const auto& weight) { return expert_block(weight.first).has_value(); };
    const bool has_experts = std::any_of(loader.weights_map.begin(), loader.weights_map.end(), is_expert);
    if ((!has_experts || given.is_draft || Workers::are_taken(model)) && Workers::leave_out(model) && !loader.no_alloc)
        log_line(path + " stays on this machine: workers serve one model with experts");
    if (!settings.slots && !Workers::are_among(model)) return;
    const Settings asked = given.real ? *given.real : settings;
    const bool keeps_experts = !settings.slots;
    if (keeps_experts) settings.slots = Budget{Budget::Unit::Share, 1};
    if (!has_experts) {
        if (!loader.no_alloc) log_line(path + " has no routed experts, so it loads as usual");
        return;
    }
    if (!settings.file.empty() && !is_named_file(given, shards, path, loader.no_alloc)) return;

    // Upstream would leave a large per-layer embedding table on the drive for some devices only.
    if (loader.lazy.mode == LLAMA_LAZY_MODE_AUTO) loader.lazy.mode = LLAMA_LAZY_MODE_ON;
    std::optional<PlannedLoad> plan;
    if (settings.slots->unit == Budget::Unit::Auto && (!loader.no_alloc || given.planned))
        plan = take_plan(params, path, splits, given);
    if (plan && plan->resident && settings.trace.empty()) return;  // only the streamer sees the routes

    // A mapping would page experts in, and raise SIGBUS if the file shrank.
    loader.use_mmap = false;
    const auto stream = model.moe_stream = std::make_shared<ModelStream>();
    stream->shards = std::move(shards);
    for (const auto& file : loader.files) stop_read_ahead(file->file_id());  // it would run on into the experts
    stream->warm_ups = given.warms_up;
    stream->check_tensors = loader.check_tensors;
    StreamedWeights::Options& options = stream->options;
    options.settings = settings;
    stream->on_cpu = given.on_cpu;
    if (plan) follow(*plan, *stream);
    if (!path.empty()) options.shard_names = names;
    options.dry = loader.no_alloc;
    options.log = log_line;
    // Upstream prefers a GPU's pinned memory to repacking.
    options.may_repack = params.use_extra_bufts && (model.devices.empty() || params.no_host);
    for (const TensorEntry& tensor : tensors) stream->tensors[tensor.name] = tensor;
    stream->context.reset(ggml_init({stream->tensors.size() * ggml_tensor_overhead(), nullptr, true}));
    stream->keeps_experts = keeps_experts;
    if (!(stream->workers = Workers::open(model, *stream))) return;
    require_shareable(asked);
    if (params.split_mode != LLAMA_SPLIT_MODE_LAYER) throw Error("workers need --split-mode layer");
    stream->workers->split(model, params, *stream, asked);
    if (options.dry) return;
    log_line(stream->workers->describe_split());
    loader.moe_loads_elsewhere = [workers = stream->workers.get()](const ggml_tensor* weight) {
        return workers->load(weight);
    };
}

bool has_workers(const llama_model& model) {
    return model.moe_stream && model.moe_stream->workers;
}

ggml_backend_dev_t device_for(const llama_model& model, int layer) {
    return has_workers(model) ? model.moe_stream->workers->device_for(layer) : nullptr;
}

ggml_tensor* create_tensor(llama_model& model, llama_model_loader& loader, const LLM_TN_IMPL& named,
                           const std::initializer_list<int64_t>& shape, int flags) {
    using Loader = llama_model_loader;
    ModelStream* stream = model.moe_stream.get();
    const std::string name = stream ? named.str() : "";
    if (!stream || !stream->tensors.count(name) || (flags & Loader::TENSOR_SKIP)) return nullptr;
    const bool is_table = (flags & Loader::TENSOR_READ_LAZY) && loader.lazy.mode == LLAMA_LAZY_MODE_ON;
    if (!is_table &&
        (stream->keeps_experts || !expert_block(name) || shape.size() != 3 || (flags & Loader::TENSOR_ALLOW_RESHAPE)))
        return nullptr;

    const ggml_tensor* described = loader.check_tensor_dims(name, shape, true, false);
    if (stream->placeholders.count(name)) return stream->placeholders[name];
    ggml_tensor* tensor = ggml_set_name(ggml_dup_tensor(stream->context.get(), described), name.c_str());
    if (is_table) stream->table = std::make_unique<StreamedTable>(tensor, stream->tensors[name]);
    if (!is_table) stream->placeholders[name] = tensor;
    model.tensors_by_name.emplace_back(name, tensor);
    ++loader.n_created;
    loader.size_data -= ggml_nbytes(tensor);
    return tensor;
}

void allocate(llama_model& model) {
    if (model.moe_stream && model.moe_stream->placeholders.empty() && !has_workers(model)) {  // all were skipped
        if (model.moe_stream->table) throw Error("this model loads no experts: unset ONEBIT_MOE_SLOTS");
        model.moe_stream.reset();
    }
    if (!model.moe_stream) return;
    model.moe_stream->allocate(model);
    if (model.moe_stream->options.dry) return;
    for (const auto& [name, tensor] : model.tensors_by_name) {
        if (!tensor->buffer || ggml_expert_stream_of(tensor) || tensor == model.per_layer_tok_embd) continue;
        ggml_backend_dev_t device = ggml_backend_buft_get_device(ggml_backend_buffer_get_type(tensor->buffer));
        const bool in_ram = !device || ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
        if (in_ram && tensor->data == ggml_backend_buffer_get_base(tensor->buffer))
            prefer_huge_pages(tensor->data, ggml_backend_buffer_get_size(tensor->buffer));
    }
}

void loaded(llama_model& model, const llama_model_loader& loader) {
    ModelStream* stream = model.moe_stream.get();
    if (!stream || stream->options.dry) return;
    describe_tables(*stream->weights, *stream);
    if (const std::string loss = stream->workers ? stream->workers->loss() : ""; !loss.empty()) throw Error(loss);
    if (!stream->on_cpu) note_overrides(loader.tensor_buft_overrides, *stream);
    for (const auto& [name, tensor] : stream->tensors) {  // the dense weights now have a copy of their own
        if (!stream->placeholders.count(name))
            stream->shards[tensor.shard]->drop_from_page_cache(tensor.offset, tensor.bytes);
    }
    for (const auto& shard : stream->shards) {
        if (!shard->unchanged())
            throw Error(shard->path() + " changed while it was loading: wait for the download to finish");
    }
}

void add_slot_memory(const llama_model& model, std::map<ggml_backend_buffer_type_t, size_t>& sizes) {
    const ModelStream* stream = model.moe_stream.get();
    if (!stream || !stream->weights) return;
    for (const Bank& bank : stream->weights->layout().banks) {
        sizes[ggml_backend_dev_buffer_type(stream->weights->device_of(bank))] += bank.sure_slots() * bank.slot_bytes;
    }
}

size_t moe_cache_size(const llama_model& model, size_t asked) {
    if (!model.moe_stream) return asked;
    if (asked && !model.moe_stream->options.dry) log_line("--moe-cache-mib is ignored: the slots are the cache");
    return 0;
}

}  // namespace moe::hook
