#include "llama/budget.h"

#include <algorithm>

#include "ggml/devices.h"
#include "llama-ext.h"
#include "llama-model.h"
#include "llama/dry_model.h"
#include "llama/one_pass.h"
#include "os/memory.h"

namespace moe {
namespace {

constexpr uint64_t kProgramBytes = 48 * MiB;        // code, stacks and the HTTP server
constexpr uint64_t kBytesPerVocabularyEntry = 600;  // the tokenizer's tables, logits and samplers
constexpr uint64_t kDriverBytes = 256 * MiB;
constexpr uint64_t kGpuMargin = 768 * MiB;  // the desktop, and scratch that the backend allocates as it goes
constexpr uint64_t kCacheDivisor = 16;  // the prompt cache and the checkpoints may each take this part of the budget
constexpr int kFewestCheckpoints = 2;   // upstream makes two near the end of a prompt

struct Pool {
    double room = 0, experts = 0;

    double share() const { return experts > 0 ? room / experts : room >= 0 ? 1 : 0; }
};

void size_server_caches(const pymoe_server& server, const DryModel& model, Plan& plan) {
    const uint64_t share = plan.budget / kCacheDivisor, asked = uint32_t(server.prompt_cache_mib) * MiB;
    plan.prompt_cache =
        server.prompt_cache_chosen && server.prompt_cache_mib >= 0 ? asked : std::min(asked, share / MiB * MiB);

    plan.checkpoints = std::max(0, server.checkpoints);
    const uint64_t one_each = plan.checkpoints ? model.checkpoint_bytes() * llama_n_seq_max(model.context()) : 0;
    if (one_each && !server.checkpoints_chosen)
        plan.checkpoints =
            int(std::min<uint64_t>(plan.checkpoints, std::max<uint64_t>(kFewestCheckpoints, share / one_each)));
    plan.checkpoint_bytes = plan.checkpoints * one_each;
}

ggml_backend_dev_t device_of(ggml_backend_buffer_type_t type) {
    return ggml_backend_buft_is_host(type) ? nullptr : ggml_backend_buft_get_device(type);
}

}  // namespace

uint64_t usable_host_memory() {
    const HostMemory memory = read_host_memory();
    // A cgroup's limit has already left the rest of the machine its room.
    return minus(memory.available, memory.limited ? std::max(64 * MiB, memory.total / 25)
                                                  : std::clamp(memory.available / 10, 256 * MiB, 6 * GiB));
}

Plan make_plan(const std::vector<std::string>& paths, llama_model_params params, const LoadOptions& options,
               uint64_t memory) {
    const Settings settings = options.settings();
    const DryModel measured(paths, params, settings.device, options.context);
    const llama_model& model = measured.model();
    const ModelStream* stream = model.moe_stream.get();
    const pymoe_server server = options.server ? *options.server : pymoe_server{};
    Plan plan;
    plan.budget = memory ? memory : usable_host_memory();
    plan.context = llama_n_ctx(measured.context());
    size_server_caches(server, measured, plan);
    plan.overhead =
        kProgramBytes + kBytesPerVocabularyEntry * model.vocab.n_tokens() +
        (model.devices.empty() ? 0 : kDriverBytes + uint64_t(settings.reads_in_flight) * settings.chunk_bytes);

    // Unified memory is charged to the GPU's own limit and to RAM, and counted once in the total.
    Pool host{double(plan.budget) - plan.prompt_cache - plan.checkpoint_bytes - plan.overhead, 0};
    std::map<ggml_backend_dev_t, Pool> gpus;
    const auto charge = [&](ggml_backend_dev_t device, double bytes, double experts) {
        if (device && !is_cpu(device)) {
            const auto [pool, first] =
                gpus.try_emplace(device, Pool{double(minus(free_memory(device), kGpuMargin)), 0});
            pool->second = {pool->second.room - bytes, pool->second.experts + experts};
            if (first) host.room += carve_out(device);
        }
        if (!device || shares_host_memory(device)) host = {host.room - bytes, host.experts + experts};
    };
    for (const auto& [type, sizes] : llama_get_memory_breakdown(measured.context())) {
        charge(device_of(type), sizes.total(), 0);
        plan.dense += sizes.model;
        plan.kv += sizes.context;
        plan.compute += sizes.compute;
    }
    for (const auto& [type, bytes] : measured.draft_bytes(server.draft, server.mtp)) {
        charge(device_of(type), bytes, 0);
        plan.companions += bytes;
    }
    charge(model.devices.empty() ? nullptr : model.devices[0].dev, server.projector_bytes, 0);
    plan.companions += server.projector_bytes;

    const bool staged = stream && settings.one_pass != OnePassMode::Off &&
                        llama_n_batch(measured.context()) > llama_n_ubatch(measured.context());
    const uint64_t kept = staged ? most_kept_bytes(model, llama_n_batch(measured.context())) : 0;
    charge(nullptr, kept, 0);
    plan.compute += kept;

    double expert_bytes = 0;
    if (stream) {
        charge(nullptr, -double(stream->lazy_bytes), 0);
        plan.dense = minus(plan.dense, stream->lazy_bytes + stream->weights->layout().bytes());
        plan.experts = stream->weights->index().total_experts();
        for (const Bank& bank : stream->weights->layout().banks) {
            double bytes = 0;
            for (int layer : bank.layers)
                bytes += double(stream->weights->index().layers[layer].experts) * bank.slot_bytes;
            charge(stream->weights->device_of(bank), -double(bank.slots * bank.slot_bytes), bytes);
            expert_bytes += bytes;
        }
    }
    plan.device = ggml_backend_dev_name(stream ? stream->weights->devices().back() : model.dev_output());

    const double tier = gpus.empty() ? 0 : settings.ram_bytes;
    plan.share = std::min(1.0, host.share());
    for (const auto& gpu : gpus) plan.share = std::min(plan.share, gpu.second.share());
    plan.resident = plan.share >= 1;
    if (!plan.resident && host.experts > 0) plan.share = std::min(plan.share, (host.room - tier) / host.experts);
    plan.slots = int(std::max(0.0, plan.share) * plan.experts);
    plan.slot_bytes = uint64_t(expert_bytes * plan.slots / std::max(1, plan.experts));
    // With a copy of what is in the slots too, the tier never has to write back.
    const double under_gpus = plan.share < 1 ? expert_bytes - host.experts : 0;
    plan.spare_ram = uint64_t(std::max(0.0, std::min(host.room - plan.share * host.experts, under_gpus)));
    return plan;
}

std::vector<std::string> Plan::explain() const {
    const auto size = [](uint64_t bytes) { return format_size(bytes); };
    return {
        "auto: " + size(budget) + " of RAM may be used; dense weights " + size(dense) + ", KV cache " + size(kv) +
            format(" (%u tokens), compute ", context) + size(compute) + ", prompt cache " + size(prompt_cache) +
            (checkpoint_bytes ? ", checkpoints " + size(checkpoint_bytes) + format(" (%d a sequence)", checkpoints)
                              : "") +
            (companions ? ", draft and projector " + size(companions) : "") + ", program " + size(overhead),
        resident ? "auto: all experts fit (" + size(slot_bytes) + "), so the model runs resident on " + device
                 : "auto: that leaves " + size(slot_bytes) + " on " + device +
                       format(" for %d of %d experts", slots, experts),
    };
}

}  // namespace moe
