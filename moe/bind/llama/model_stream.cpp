#include "bind/llama/model_stream.h"

#include "bind/ggml/check_experts.h"
#include "bind/llama/growing_cells.h"
#include "engine/base/json.h"
#include "llama-context.h"
#include "llama-impl.h"
#include "llama-model.h"
#include "platform/platform.h"

namespace moe {
namespace {

struct Registry {
    std::mutex mutex;
    std::vector<ModelStream*> streams;
};

// Never destroyed: a model may be freed after the statics are.
Registry& registry() {
    static Registry* instance = [] {
        std::atexit([] { for_each_stream([](ModelStream& stream) { stream.publish_stats(); }); });
        call_in_forked_child([] { instance = new Registry; });
        return new Registry;
    }();
    return *instance;
}

uint64_t available_ram(const llama_model& model) {
    HostMemory memory = system_environment().memory();
    for (const auto& [type, bytes] : model.memory_breakdown()) {  // allocated, but not yet touched
        if (type == ggml_backend_cpu_buffer_type()) memory.available = minus(memory.available, bytes);
    }
    return memory.takeable();
}

}  // namespace

// As a warning, because upstream's programs hide the library's other levels by default.
void log_line(const std::string& line) {
    LLAMA_LOG_WARN("moe-stream: %s\n", line.c_str());
}

void for_each_stream(const std::function<void(ModelStream&)>& action) {
    const std::lock_guard lock(registry().mutex);
    for (ModelStream* stream : registry().streams) action(*stream);
}

ModelStream::~ModelStream() {
    if (inherited()) (void)weights.release(), (void)table.release();
    if (!streamer()) return;
    {
        const std::lock_guard lock(registry().mutex);
        auto& all = registry().streams;
        all.erase(std::remove(all.begin(), all.end(), this), all.end());
    }
    publish_stats();
}

void ModelStream::allocate(const llama_model& model) {
    Environment& environment = system_environment();
    const int top_k = int(model.hparams.n_expert_used_max());
    for (const auto& entry : placeholders) blocks.push_back(*expert_block(entry.first));
    std::sort(blocks.begin(), blocks.end());
    blocks.erase(std::unique(blocks.begin(), blocks.end()), blocks.end());
    if (workers) workers->assign(*this, placeholders, top_k, options.dry);
    std::vector<TensorEntry> entries;
    for (const auto& entry : placeholders) entries.push_back(tensors.at(entry.first));
    Index index(shards, entries, top_k);
    index.partial = bool(workers);
    options.choice.usual = [&](int block) {
        return on_cpu && on_cpu(block) ? ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU)
                                       : model.dev_layer(block);
    };
    for (const llama_device& each : model.devices) {
        fuses |= is_remote(each.dev) || traits_of(each.dev).fuses;
        if (!is_remote(each.dev)) options.choice.gpus.push_back(each.dev);
    }
    if (!options.dry) {
        const std::string& stats_file = options.settings.stats_file;
        if (!stats_file.empty()) open_output(environment, "ONEBIT_MOE_STATS", stats_file);
        if (check_tensors) check_experts(environment, index);
        options.available_ram = available_ram(model);
    }
    weights = std::make_unique<StreamedWeights>(environment, std::move(index), placeholders, options);
    if (options.dry) return;
    if (table) table->connect(environment, *streamer(), options.log);
    const std::lock_guard lock(registry().mutex);
    registry().streams.push_back(this);
}

Report ModelStream::report() const {
    Report all = weights->report();
    for (const auto& [address, report] : workers ? workers->reports() : std::map<std::string, Report>())
        all.add_worker(address, report);
    return all;
}

void ModelStream::log_once(const std::string& line) {
    std::unique_lock lock(log_mutex);
    if (!logged.insert(line).second) return;
    lock.unlock();
    log_line(line);
}

Shape ModelStream::live_shape() const {
    Shape all = streamer()->live_shape();
    if (!workers) return all;
    const Shape own = std::exchange(all, {0, weights->index().top_k, std::vector<int>(blocks.size()), {}});
    const auto add = [&](const Index& index, const Shape& shape) {
        for (int layer = 0; layer < shape.layers(); ++layer) {
            const auto place = std::lower_bound(blocks.begin(), blocks.end(), index.layers[layer].block);
            all.bank_of_layer[place - blocks.begin()] = int(all.capacity.size()) + shape.bank_of_layer[layer];
        }
        all.capacity.insert(all.capacity.end(), shape.capacity.begin(), shape.capacity.end());
        all.experts = std::max(all.experts, index.experts);
    };
    add(weights->index(), own);
    for (const Workers::Worker& worker : workers->all()) add(*worker.index, worker.shape);
    return all;
}

void ModelStream::publish_stats() {
    if (!std::exchange(published, true)) publish(report(), options.settings);
}

void publish(const Report& report, const Settings& settings) try {
    if (settings.print_stats) fputs(report.summary().c_str(), stderr);
    if (!settings.stats_file.empty())
        system_environment().create(settings.stats_file, 0)->append(text_of(report) + "\n");
} catch (const Error& error) {
    fprintf(stderr, "moe-stream: %s\n", error.what());
}

ContextStream::ContextStream() = default;

ContextStream::~ContextStream() {
    if (model && model->inherited()) (void)cells.release(), (void)checkpoints.release();
}

ContextStream& ContextStream::of(llama_context& context) {
    if (!context.moe_stream) context.moe_stream = std::make_shared<ContextStream>();
    return *context.moe_stream;
}

}  // namespace moe
