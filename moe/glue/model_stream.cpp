#include "glue/model_stream.h"

#include <algorithm>

#include "core/memory.h"
#include "glue/budget.h"
#include "glue/devices.h"
#include "glue/gpu_store.h"
#include "glue/repack.h"
#include "llama-impl.h"
#include "llama-model.h"

namespace moe {
namespace {

struct Registry {
    std::mutex mutex;
    std::vector<ModelStream*> streams;
};

// Never destroyed: a model may be freed after the statics are.
Registry& registry() {
    static Registry* const instance = [] {
        std::atexit([] { for_each_stream([](ModelStream& stream) { stream.publish_stats(); }); });
        return new Registry;
    }();
    return *instance;
}

// While --fit sizes the context, `auto` holds half of each GPU for the slots.
Budget provisional_budget(const std::vector<ggml_backend_dev_t>& devices, const Index& index) {
    uint64_t bytes = 0;
    for (ggml_backend_dev_t device : devices) bytes += is_cpu(device) ? 0 : free_memory(device) / 2;
    const uint64_t least = 2 * index.layers.size() * kMaxParts * host_span(index.largest_part(), index.alignment());
    return {Budget::Unit::Bytes, double(std::max(bytes, least))};
}

void add_gpu_stores(const ModelStream& self, uint64_t host_available, Stores& stores) {
    for (size_t d = 0; d < self.devices.size(); ++d) {
        ggml_backend_dev_t device = self.devices[d];
        if (is_cpu(device)) continue;
        uint64_t bytes = 0;
        for (const Bank& bank : self.layout.banks)
            bytes += bank.placement.device == int(d) ? bank.slots * bank.slot_bytes : 0;
        const uint64_t room = shares_host_memory(device) ? host_available + carve_out(device) : UINT64_MAX;
        require_room(self.layout, bytes, std::min(room, free_memory(device)), ggml_backend_dev_name(device));

        const auto transfers = std::make_shared<Transfers>(device);
        for (size_t i = 0; i < stores.size(); ++i) {
            const Bank& bank = self.layout.banks[i];
            if (bank.placement.device == int(d))
                stores[i] = std::make_unique<GpuStore>(*self.index, bank, transfers, self.settings.staging);
        }
    }
}

Stores make_stores(ModelStream& self, const llama_model& model) {
    uint64_t available = read_host_memory().available;
    for (const auto& [type, bytes] : model.memory_breakdown()) {  // allocated, but not yet touched
        if (type == ggml_backend_cpu_buffer_type()) available = minus(available, minus(bytes, self.lazy_bytes));
    }
    if (self.settings.ram_bytes && std::all_of(self.devices.begin(), self.devices.end(), is_cpu)) {
        log_line("ONEBIT_MOE_RAM is ignored: the slots are in RAM themselves");
        self.settings.ram_bytes = 0;
    }
    const uint64_t tier = std::min(self.settings.ram_bytes, minus(self.index->total_bytes(), self.layout.bytes()));
    if (tier > available) {
        throw Error(format("ONEBIT_MOE_RAM asks for %s and %s is available: lower it", format_size(tier).c_str(),
                           format_size(available).c_str()));
    }
    Stores stores;
    add_host_stores(*self.index, self.layout, available - tier, true, log_line, stores);
    add_gpu_stores(self, available - tier, stores);
    return stores;
}

// The scheduler runs a matmul where its weight's buffer is, so each placeholder gets one on its device.
void connect_placeholders(ModelStream& self, const Stores& stores) {
    for (ggml_backend_dev_t device : self.devices) {
        const auto& buffer = self.empty_buffers.emplace_back(
            ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device), self.dry_load ? 0 : 256));
        if (!buffer) throw Error(format("%s is out of memory: lower ONEBIT_MOE_SLOTS", ggml_backend_dev_name(device)));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    for (int layer = 0; layer < int(self.index->layers.size()); ++layer) {
        const auto& parts = self.index->layers[layer].parts;
        const Placement& placement = self.layout.bank(layer).placement;
        self.routing.emplace_back();
        for (int part = 0; part < int(parts.size()); ++part) {
            const auto* store = self.dry_load || placement.host
                                    ? nullptr
                                    : static_cast<GpuStore*>(stores[self.layout.bank_of_layer[layer]].get());
            self.streams.push_back(
                {&kExpertCalls, &self, layer, part, int(parts.size()), store ? store->tensor(part) : nullptr});
            ggml_tensor* tensor = self.placeholders.at(parts[part].tensor.name);
            ggml_expert_stream_attach(tensor, &self.streams.back());
            tensor->buffer = self.empty_buffers[placement.device].get();
            // On the host, an address that faults: code that ignores the stream must not compute from garbage.
            if (!self.dry_load)
                tensor->data =
                    placement.host ? reinterpret_cast<void*>(64) : ggml_backend_buffer_get_base(tensor->buffer);
        }
    }
}

// Repacking costs every miss CPU time, so by default it is for slots that are filled only once.
bool wants_repacking(const ModelStream& self) {
    const bool all_fit = self.layout.slots() == self.index->total_experts();
    return self.upstream_repacks && self.settings.repack.value_or(all_fit);
}

// Whether any part will be repacked.
bool connect_repacking(ModelStream& self, const Stores& stores) {
    ggml_backend_buffer_t buffer = self.empty_buffers.emplace_back(make_repack_buffer()).get();
    bool any = false;
    for (size_t i = 0; buffer && i < stores.size(); ++i) {
        if (!self.layout.banks[i].placement.host) continue;
        for (int layer : self.layout.banks[i].layers) {
            const auto& parts = self.index->layers[layer].parts;
            for (int part = 0; part < int(parts.size()); ++part) {
                ggml_tensor* tensor = self.placeholders.at(parts[part].tensor.name);
                if (!use_repacked_kernel(tensor, buffer)) continue;
                static_cast<HostStore&>(*stores[i]).on_arrival(part, [like = *tensor](uint8_t* data) {
                    repack_part(like, data);
                });
                any = true;
            }
        }
    }
    return any;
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

ModelStream::ModelStream(Settings chosen, Shards files, bool dry)
    : settings(std::move(chosen)), shards(std::move(files)), dry_load(dry) {}

ModelStream::~ModelStream() {
    if (!streamer) return;
    {
        const std::lock_guard lock(registry().mutex);
        auto& all = registry().streams;
        all.erase(std::remove(all.begin(), all.end(), this), all.end());
    }
    const bool idle = streamer->stop();
    publish_stats();
    if (idle) return;
    log_line("the drive has not answered a read, so the slots stay allocated");
    (void)streamer.release();
}

void ModelStream::allocate(const llama_model& model) {
    std::vector<TensorEntry> entries;
    for (const auto& entry : placeholders) entries.push_back(tensors.at(entry.first));
    index.emplace(shards, entries, int(model.hparams.n_expert_used_max()));
    const std::vector<Placement> placements = place_layers(model, *index, settings.device, devices);
    const bool provisional = settings.slots->unit == Budget::Unit::Auto;
    layout = lay_out(*index, placements, provisional ? provisional_budget(devices, *index) : *settings.slots,
                     settings.per_layer);
    if (dry_load) return connect_placeholders(*this, {});

    if (!settings.stats_file.empty()) fclose(open_output("ONEBIT_MOE_STATS", settings.stats_file));
    Stores stores = make_stores(*this, model);
    connect_placeholders(*this, stores);
    const bool repacked = wants_repacking(*this) && connect_repacking(*this, stores);
    streamer = std::make_unique<Streamer>(settings, *index, layout, std::move(stores),
                                          real_drive(settings.engine, log_line), log_line);
    log_line(format("streaming with %d of %d experts (%s) in slots on %s%s", layout.slots(), index->total_experts(),
                    format_size(layout.bytes()).c_str(), report().device.c_str(), repacked ? ", repacked" : ""));
    if (settings.subst > 0)
        log_line(format("ONEBIT_MOE_SUBST=%g substitutes missing experts: the results are not exact", settings.subst));

    const std::lock_guard lock(registry().mutex);
    registry().streams.push_back(this);
}

Report ModelStream::report() const {
    Report result = streamer->report();
    for (ggml_backend_dev_t device : devices)
        result.device += (result.device.empty() ? "" : ",") + std::string(ggml_backend_dev_name(device));
    return result;
}

void ModelStream::publish_stats() {
    if (std::exchange(published, true)) return;
    if (settings.print_stats) fputs(report().summary().c_str(), stderr);
    if (settings.stats_file.empty()) return;
    FILE* file = fopen(settings.stats_file.c_str(), "we");
    const bool written = file && fputs((report().json().text() + "\n").c_str(), file) >= 0;
    if ((file && fclose(file) != 0) || !written)
        fprintf(stderr, "moe-stream: cannot write %s\n", settings.stats_file.c_str());
}

}  // namespace moe
