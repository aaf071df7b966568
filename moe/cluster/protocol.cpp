#include "cluster/protocol.h"

#include "engine/io/reader.h"

namespace moe {
namespace {

constexpr size_t kSampledTensors = 128;
constexpr uint64_t kSampleBytes = 512;
constexpr int kDeepest = 8;

uint64_t sample(Environment& environment, const ModelFiles& model, const TensorEntry& tensor) {
    return hash(read_bytes(environment, model.shards[tensor.shard], tensor.offset + tensor.bytes / 2,
                           std::min(kSampleBytes, tensor.bytes / 2)));
}

}  // namespace

Json parse_message(std::string_view text) {
    const auto shallow = [](int depth, Json::parse_event_t, const Json&) {
        return depth <= kDeepest ? true : throw Error("a message is nested too deeply");
    };
    Json message = Json::parse(text, shallow, false);
    if (!message.is_object()) throw Error("a message makes no sense");
    return message;
}

Json fingerprint(Environment& environment, const ModelFiles& model) {
    Json tensors = Json::array();
    for (const auto& [name, tensor] : model.tensors) {
        Json& entry = tensors.emplace_back(Json::array({name, tensor.type, tensor.shape}));
        if (hash(name) / 1024 % (model.tensors.size() / kSampledTensors + 1) == 0)
            entry.push_back(sample(environment, model, tensor));
    }
    return tensors;
}

void require_same_model(Environment& environment, const ModelFiles& own, const Json& fingerprint,
                        const std::function<std::string(int)>& type_name) {
    std::map<std::string, const Json*> theirs;
    for (const Json& entry : fingerprint) theirs[entry.at(0)] = &entry;
    for (const auto& [name, tensor] : own.tensors) {
        if (!theirs.count(name) || theirs[name]->at(2) != Json(tensor.shape))
            throw Error("it has another model: its " + name + " is not the server's");
    }
    for (const auto& [name, tensor] : own.tensors) {
        if (theirs[name]->at(1) != tensor.type)
            throw Error("it has another quant: its " + name + " is " + type_name(tensor.type));
    }
    for (const auto& [name, tensor] : own.tensors) {
        if (theirs[name]->size() > 3 && theirs[name]->at(3) != sample(environment, own, tensor))
            throw Error("it has another model: the weights in its " + name + " differ");
    }
}

void require_shareable(const Settings& settings) {
    if (settings.subst > 0) throw Error("ONEBIT_MOE_SUBST does not work with workers: unset it");
    if (!settings.trace.empty()) throw Error("ONEBIT_MOE_TRACE does not work with workers: record on one machine");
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
    json.at("held_experts").get_to(report.held_experts);
    json.at("idle_bytes").get_to(report.idle_bytes);
    json.at("direct_io").get_to(report.direct_io);
    json.at("experts_per_layer").get_to(report.experts_per_layer);
    json.at("blocks").get_to(report.blocks);
    json.at("resident").get_to(report.resident);
    json.at("cpu_twin").get_to(report.comparisons);
    report.resident.resize(report.blocks.size());
    report.counters = Stats().figures();
    for (Figure& figure : report.counters) figure.value = json.at(figure.name);
    return report;
}

}  // namespace moe
