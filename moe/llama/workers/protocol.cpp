#include "llama/workers/protocol.h"

#include "ggml/devices.h"
#include "io/reader.h"
#include "os/memory.h"
#include "os/system.h"

namespace moe {
namespace {

constexpr size_t kSampledTensors = 128;
constexpr uint64_t kSampleBytes = 512;
constexpr double kMemoryForLayers = 0.8;
constexpr double kUsualDriveRate = 4e9;

uint64_t sample(const ModelFiles& model, const TensorEntry& tensor) {
    return hash(read_bytes(system_environment(), model.shards[tensor.shard], tensor.offset + tensor.bytes / 2,
                           std::min(kSampleBytes, tensor.bytes / 2)));
}

}  // namespace

const char* protocol_version() {
    return PYMOE_PROTOCOL_VERSION;
}

const RpcCalls& rpc_calls() {
    ggml_backend_reg_t backend = ggml_backend_reg_by_name("RPC");
    if (!backend) throw Error("ggml's RPC backend is not loaded");
    return *static_cast<RpcCalls*>(ggml_backend_reg_get_proc_address(backend, RpcCalls::kName));
}

Json fingerprint(const ModelFiles& model) {
    Json tensors = Json::array();
    for (const auto& [name, tensor] : model.tensors) {
        Json& entry = tensors.emplace_back(Json::array({name, tensor.type, tensor.shape}));
        if (hash(name) / 1024 % (model.tensors.size() / kSampledTensors + 1) == 0)
            entry.push_back(sample(model, tensor));
    }
    return tensors;
}

void require_same_model(const ModelFiles& own, const Json& fingerprint) {
    std::map<std::string, const Json*> theirs;
    for (const Json& entry : fingerprint) theirs[entry.at(0)] = &entry;
    for (const auto& [name, tensor] : own.tensors) {
        if (!theirs.count(name) || theirs[name]->at(2) != Json(tensor.shape))
            throw Error("it has another model: its " + name + " is not the server's");
    }
    for (const auto& [name, tensor] : own.tensors) {
        if (theirs[name]->at(1) != tensor.type)
            throw Error("it has another quant: its " + name + " is " + ggml_type_name(ggml_type(tensor.type)));
    }
    for (const auto& [name, tensor] : own.tensors) {
        if (theirs[name]->size() > 3 && theirs[name]->at(3) != sample(own, tensor))
            throw Error("it has another model: the weights in its " + name + " differ");
    }
}

void require_shareable(const Settings& settings) {
    if (settings.subst > 0) throw Error("ONEBIT_MOE_SUBST does not work with workers: unset it");
    if (!settings.trace.empty()) throw Error("ONEBIT_MOE_TRACE does not work with workers: record on one machine");
}

Capacity capacity_of(ggml_backend_dev_t device, int devices, const Settings& settings, double expert_bytes) {
    size_t free = 0, total = 0;
    if (!shares_host_memory(device)) ggml_backend_dev_memory(device, &free, &total);
    Capacity capacity{kMemoryForLayers * (total + double(read_host_memory().total) / devices)};
    const Budget slots = settings.slots.value_or(Budget());
    if (slots.unit == Budget::Unit::Share) capacity.share = slots.amount;
    if (slots.unit == Budget::Unit::Count || slots.unit == Budget::Unit::Bytes) {
        const double unit = slots.unit == Budget::Unit::Count ? expert_bytes : 1;
        capacity.bytes = (slots.amount * unit + settings.ram_bytes.value_or(0)) / devices;
    }
    const char* measured = getenv("PYMOE_DRIVE_RATE");
    for (size_t drive = 0; drive <= settings.mirrors.size(); ++drive) {
        capacity.drive_rate += !settings.pace.empty() ? 1e9 * settings.pace[std::min(drive, settings.pace.size() - 1)]
                               : measured             ? std::max(1.0, atof(measured))
                                                      : kUsualDriveRate;
    }
    capacity.drive_rate /= devices;
    return capacity;
}

Json pack(const Report& report) {
    Json json = report;
    json["experts_per_layer"] = report.experts_per_layer;
    json["blocks"] = report.blocks;
    json["resident"] = report.resident;
    return json;
}

Report unpack_report(const Json& json) {
    Report report;
    json.at("device").get_to(report.device);
    json.at("slots").get_to(report.slots);
    json.at("slot_bytes").get_to(report.slot_bytes);
    json.at("lent_bytes").get_to(report.lent_bytes);
    json.at("ram_slots").get_to(report.ram_slots);
    json.at("ram_resident").get_to(report.ram_resident);
    json.at("direct_io").get_to(report.direct_io);
    json.at("experts_per_layer").get_to(report.experts_per_layer);
    json.at("blocks").get_to(report.blocks);
    json.at("resident").get_to(report.resident);
    report.resident.resize(report.blocks.size());
    report.counters = Stats().figures();
    for (Figure& figure : report.counters) figure.value = json.at(figure.name);
    return report;
}

}  // namespace moe
