#include "bind/ggml/streamed_weights.h"

#include "backends/cpu/repack.h"
#include "bind/ggml/gpu_store.h"
#include "engine/io/mirrors.h"

namespace moe {
namespace {

// While --fit places the layers, `auto` holds two layers' experts.
Budget provisional_budget(const Index& index) {
    return {Budget::Unit::Count, double(std::max(2 * index.experts, int(index.layers.size())))};
}

uint64_t tier_bytes(const Layout& layout, uint64_t asked) {
    const std::vector<int> places = count_places(layout, asked);
    uint64_t bytes = 0;
    for (size_t i = 0; i < places.size(); ++i) bytes += places[i] * layout.banks[i].slot_bytes;
    return bytes;
}

}  // namespace

StreamedWeights::StreamedWeights(Environment& environment, Index index, const Placeholders& placeholders,
                                 Options options)
    : index_(std::move(index)), routing_(index_.layers.size()) {
    Settings& settings = options.settings;
    if (index_.layers.empty()) {  // it only counts the batches
        settings.warm = settings.elastic = false;
        settings.prefetch = 0;
        settings.ram_bytes = 0;
        settings.mirrors.clear();
    }
    const std::vector<Placement> placements = place_layers(index_, options.choice, settings.device, devices_);
    const bool provisional = settings.slots->unit == Budget::Unit::Auto;
    layout_ =
        lay_out(index_, placements, provisional ? provisional_budget(index_) : *settings.slots, settings.per_layer);
    banks_.resize(layout_.banks.size());
    if (!options.dry) open_idle_pools(settings);
    Stores stores = options.dry ? Stores() : make_stores(options);
    connect(placeholders, options.dry);
    if (options.dry) return;

    // Repacking costs every miss CPU time, so by default it is for slots that are filled only once.
    const bool repacked = options.may_repack && settings.repack.value_or(layout_.slots() == index_.total_experts()) &&
                          connect_repacking(placeholders, stores);
    const Log& log = options.log;
    admit_twins(settings, log);
    streamer_ = std::make_unique<Streamer>(environment, settings, index_, layout_, std::move(stores),
                                           open_mirrors(environment, index_, options.shard_names, settings, log), log);
    if (index_.layers.empty()) return;
    const Report now = report();
    const int bindings = layout_.bindings();
    const std::string spread = bindings > int(layout_.banks.size()) ? format(", in %d bindings", bindings) : "";
    log(format("streaming with %d of %d experts (%s) in slots on %s%s%s", now.slots, index_.total_experts(),
               format_size(now.slot_bytes).c_str(), now.device.c_str(), spread.c_str(), repacked ? ", repacked" : ""));
    if (settings.subst > 0)
        log(format("ONEBIT_MOE_SUBST=%g substitutes missing experts: the results are not exact", settings.subst));
}

void StreamedWeights::open_idle_pools(const Settings& settings) {
    const auto open = [&](ggml_backend_dev_t device, int number) -> IdlePool& {
        return idle_pools_.try_emplace(device, IdlePool{number, std::make_shared<PieceStock>(device), 0}).first->second;
    };
    if (settings.idle.most_in_tier) open(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU), IdleMemory::kRam);
    for (const Bank& bank : layout_.banks) {
        if (!bank.idle_slots) continue;
        IdlePool& pool = open(device_of(bank), bank.placement.host ? IdleMemory::kRam : bank.placement.device);
        if (!bank.placement.host) pool.slack_bytes += kMaxParts * pool.stock->each;
    }
}

Transfers* StreamedWeights::transfers(ggml_backend_dev_t device) const {
    return transfers_.count(device) ? transfers_.at(device).get() : nullptr;
}

const StreamedWeights::IdlePool* StreamedWeights::idle_pool(ggml_backend_dev_t device) const {
    const auto found = idle_pools_.find(device);
    return found == idle_pools_.end() ? nullptr : &found->second;
}

Stores StreamedWeights::make_stores(Options& options) {
    uint64_t& asked = options.settings.ram_bytes.emplace(options.settings.ram_bytes.value_or(0));
    if (asked && std::all_of(devices_.begin(), devices_.end(), is_cpu)) {
        options.log("ONEBIT_MOE_RAM is ignored: the slots are in RAM themselves");
        asked = 0;
    }
    // Duplicates only spare write-backs, so they give way.
    const uint64_t useful = std::min(asked, minus(index_.total_bytes(), layout_.sure_bytes()));
    if (useful > options.available_ram) {
        throw Error(format("ONEBIT_MOE_RAM asks for %s and %s is available: lower it", format_size(useful).c_str(),
                           format_size(options.available_ram).c_str()));
    }
    if (tier_bytes(layout_, asked) + layout_.sure_bytes() > options.available_ram) {
        uint64_t& idle = options.settings.idle.most_in_tier;
        idle = minus(idle, std::exchange(asked, useful) - useful);
    }
    const uint64_t available = minus(options.available_ram, tier_bytes(layout_, asked));

    Stores stores = make_host_stores(index_, layout_, available, true, options.log);
    for (ggml_backend_dev_t device : devices_) {
        if (is_cpu(device)) continue;
        uint64_t bytes = 0;
        for (const Bank& bank : layout_.banks)
            bytes += device_of(bank) == device ? bank.sure_slots() * bank.slot_bytes : 0;
        const ggml_device_traits traits = traits_of(device);
        const uint64_t room = traits.unified ? available + traits.carve_out_bytes : UINT64_MAX;
        require_room(layout_, bytes, std::min(room, traits.free_bytes), ggml_backend_dev_name(device));

        const auto transfers = transfers_[device] = std::make_shared<Transfers>(
            device, *copy_calls(device), options.pinnable.value_or(traits.pinnable_bytes), options.log);
        for (size_t i = 0; i < stores.size(); ++i) {
            if (device_of(layout_.banks[i]) != device) continue;
            const auto store = std::make_shared<GpuStore>(index_, layout_.banks[i], transfers,
                                                          idle_pool(device) ? idle_pool(device)->stock : nullptr,
                                                          options.settings.staging);
            stores[i] = {nullptr, store, store, traits.unified, traits.duplex};
            for (int part = 0; part < kMaxParts; ++part) banks_[i][part] = store->bank(part);
        }
    }
    return stores;
}

// The scheduler runs a matmul where its weight's buffer is, so each placeholder gets one on its device.
void StreamedWeights::connect(const Placeholders& placeholders, bool dry) {
    for (ggml_backend_dev_t device : devices_) {
        const auto& buffer = empty_buffers_.emplace_back(
            ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(device), dry ? 0 : 256));
        if (!buffer) throw Error(format("%s is out of memory: lower ONEBIT_MOE_SLOTS", ggml_backend_dev_name(device)));
        ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    }
    for (int layer = 0; layer < int(index_.layers.size()); ++layer) {
        const auto& parts = index_.layers[layer].parts;
        const Placement& placement = layout_.bank(layer).placement;
        for (int part = 0; part < int(parts.size()); ++part) {
            Stream& stream =
                streams_.emplace_back(ggml_expert_stream{&kExpertCalls, this, layer, part, int(parts.size()),
                                                         banks_[layout_.bank_of_layer[layer]][part], 0, 0, 0});
            if (!ggml_expert_stream_register(&stream)) throw Error("this process streams too many models: close one");
            ggml_tensor* tensor = placeholders.at(parts[part].tensor.name);
            ggml_expert_stream_attach(tensor, &stream);
            tensor->buffer = empty_buffers_[placement.device].get();
            // On the host, an address that faults: code that ignores the stream must not compute from garbage.
            if (!dry)
                tensor->data =
                    placement.host ? reinterpret_cast<void*>(64) : ggml_backend_buffer_get_base(tensor->buffer);
        }
    }
}

// Only for banks with a RAM tier under them.
void StreamedWeights::admit_twins(const Settings& settings, const Log& log) {
    if (settings.cpu_share == 0 || !settings.overlap) return;
    const std::vector<int> places = count_places(layout_, settings.ram_bytes.value_or(0));
    for (Stream& stream : streams_) {
        if (places[layout_.bank_of_layer[stream.layer]] == 0) continue;
        const Twins::OfLayer twins =
            twins_.admit(device_of(layout_.bank(stream.layer)), index_.layers[stream.layer], log);
        stream.twin_tokens = twins.tokens;
        stream.twin_order = twins.orders[stream.part];
    }
}

// Whether any part will be repacked.
bool StreamedWeights::connect_repacking(const Placeholders& placeholders, const Stores& stores) {
    ggml_backend_buffer_t buffer = empty_buffers_.emplace_back(make_repack_buffer()).get();
    bool any = false;
    for (int layer = 0; buffer && layer < int(index_.layers.size()); ++layer) {
        HostStore* const store = stores[layout_.bank_of_layer[layer]].host.get();
        const auto& parts = index_.layers[layer].parts;
        for (int part = 0; store && part < int(parts.size()); ++part) {
            ggml_tensor* tensor = placeholders.at(parts[part].tensor.name);
            if (!use_repacked_kernel(tensor, buffer)) continue;
            store->on_arrival(part, [like = *tensor](uint8_t* data) { repack_part(like, data); });
            any = true;
        }
    }
    return any;
}

void StreamedWeights::begin_batch(Streamer::Batch batch) {
    streamer_->begin_batch(std::move(batch));
    claimed_layer_ = -1;
}

bool StreamedWeights::claim(int layer, const ggml_tensor* ids) {
    const bool same_layer = std::exchange(claimed_layer_, layer) == layer;
    return std::exchange(claimed_ids_, ids) != ids || !same_layer;
}

Report StreamedWeights::report() const {
    Report result = streamer_->report();
    result.comparisons = twins_.comparisons();
    for (ggml_backend_dev_t device : devices_)
        result.device += (result.device.empty() ? "" : ",") + std::string(ggml_backend_dev_name(device));
    return result;
}

}  // namespace moe
