// pymoe.h: the tools that look at a model or at the machine.
#include "bind/api/guarded.h"
#include "bind/ggml/twins.h"
#include "bind/llama/calls.h"
#include "bind/llama/header.h"
#include "bind/llama/load_options.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/plan/machines.h"
#include "bind/llama/plan/plan_json.h"
#include "cluster/split.h"
#include "engine/base/json.h"
#include "engine/io/mirror_writer.h"
#include "engine/io/unfinished.h"
#include "lab/drive_speed.h"
#include "platform/platform.h"

using namespace moe;

namespace {

Json describe_size_classes(const Index& index) {
    Json classes = Json::array();
    for (const Layer& layer : index.layers) {
        if (layer.size_class == int(classes.size())) {
            Json parts = Json::array();
            for (const Part& part : layer.parts) {
                const TensorEntry& t = part.tensor;
                parts.push_back({{"name", split(t.name, '.')[2]},
                                 {"type", ggml_type_name(ggml_type(t.type))},
                                 {"type_id", t.type},
                                 {"columns", t.shape[0]},
                                 {"rows", t.shape[1]},
                                 {"bytes", part.bytes},
                                 {"shard", t.shard},
                                 {"offset", t.offset}});
            }
            classes.push_back({{"layers", Json::array()}, {"expert_bytes", layer.expert_bytes()}, {"parts", parts}});
        }
        classes[layer.size_class]["layers"].push_back(layer.block);
    }
    return classes;
}

Json inspect(const Header& header) {
    const Index index = header.index();
    uint64_t all = 0, per_token = 0, tables = 0;
    const auto named = [&](const char* name) {
        return std::any_of(header.tensors.begin(), header.tensors.end(),
                           [&](const TensorEntry& t) { return t.name == name; });
    };
    for (const TensorEntry& tensor : header.tensors) {
        all += tensor.bytes;
        const bool looked_up = tensor.name == "per_layer_token_embd.weight" ||
                               (tensor.name == "token_embd.weight" && named("output.weight"));
        if (looked_up) tables += tensor.bytes;
    }
    for (const Layer& layer : index.layers) per_token += index.top_k * layer.expert_bytes();
    std::vector<std::string> shards;
    for (const auto& shard : header.shards) shards.push_back(shard->path());
    const auto is_of_mtp_head = [](const TensorEntry& tensor) {
        return tensor.name.find(".nextn.") != std::string::npos;
    };

    return {{"architecture", header.architecture},
            {"shards", shards},
            {"context_length", header.context_length},
            {"layers", index.layers.size()},
            {"experts", index.experts},
            {"top_k", index.top_k},
            {"total_experts", index.total_experts()},
            {"expert_bytes", index.total_bytes()},
            {"dense_bytes", all - index.total_bytes()},
            {"bytes_per_token", per_token},
            {"dense_bytes_per_token", all - index.total_bytes() - tables},
            {"size_classes", describe_size_classes(index)},
            {"has_mtp_head", std::any_of(header.tensors.begin(), header.tensors.end(), is_of_mtp_head)},
            {"replay_tokens", header.replay_tokens}};
}

}  // namespace

const char* pymoe_check_variables(const char* const* variables) {
    return guarded(
        [&] { return text_of({{"auto", streaming_settings(variables).slots->unit == Budget::Unit::Auto}}); });
}

const char* pymoe_parse_size(const char* text) {
    return guarded([&] {
        const auto bytes = parse_size(text);
        if (!bytes) throw Error(moe::format("'%s' is not a size: give a unit, as in 512M or 24G", text));
        return text_of({{"bytes", *bytes}});
    });
}

const char* pymoe_host_memory(void) {
    return guarded([] {
        const HostMemory memory = system_environment().memory();
        return text_of({{"total", memory.total},
                        {"available", memory.takeable()},
                        {"commit", memory.commit == UINT64_MAX ? Json() : Json(memory.commit)},
                        {"limited", memory.limited},
                        {"usable", memory.usable()}});
    });
}

const char* pymoe_inspect(const char* path) {
    return guarded([&] { return text_of(inspect(read_header(path))); });
}

const char* pymoe_tensor_names(const char* path) {
    return guarded([&] {
        Json names = Json::array();
        for (const TensorEntry& tensor : read_shards({path}).tensors) names.push_back(tensor.name);
        return text_of({{"names", names}});
    });
}

const char* pymoe_check_finished(const char* path) {
    return guarded([&] {
        const Header header = read_header(path);
        require_finished(system_environment(), header.shards, header.tensors);
        return text_of(Json::object());
    });
}

const char* pymoe_holes(const char* path) {
    return guarded([&] {
        Json holes = Json::array();
        for (const File::Hole& hole : system_environment().open(path)->holes()) holes.push_back({hole.start, hole.end});
        return text_of({{"holes", holes}});
    });
}

const char* pymoe_shard_path(const char* path, int32_t shard) {
    return guarded([&] { return shard_paths(path).at(shard); });
}

const char* pymoe_size_slots(const char* path, const char* slots) {
    return guarded([&] {
        const std::string variable = std::string("ONEBIT_MOE_SLOTS=") + slots;
        const char* variables[] = {variable.c_str(), nullptr};
        const Index index = read_header(path).index();
        const Layout layout =
            lay_out(index, std::vector<Placement>(index.layers.size()), *streaming_settings(variables).slots, false);
        return text_of({{"slots", layout.slots()}, {"bytes", layout.bytes()}});
    });
}

const char* pymoe_machine(const char* name) {
    return guarded([&] { return text_of(describe(name ? read_machine(name) : describe_machine(default_gpus()))); });
}

const char* pymoe_count_layers(int32_t machines, const double* bytes, const double* drive_rates, int32_t layers,
                               double layer_bytes) {
    return guarded([&] {
        std::vector<Capacity> capacities;
        for (int i = 0; i < machines; ++i) capacities.push_back({bytes[i], 0, drive_rates[i]});
        return text_of({{"layers", count_layers(capacities, layers, layer_bytes)}});
    });
}

int32_t pymoe_cores(void) {
    return system_environment().cores();
}

const char* pymoe_measure_drive(const char* path, const char* const* variables, double seconds) {
    return guarded([&] {
        Environment& environment = system_environment();
        const DriveSpeed speed =
            measure_drive(environment, environment.open(path), streaming_settings(variables), seconds, log_line);
        return text_of({{"bytes_per_s", speed.bytes_per_s}, {"engine", speed.engine}, {"direct_io", speed.direct}});
    });
}

const char* pymoe_compare_twin(const char* name) {
    return guarded([&] {
        const ggml_backend_dev_t device = ggml_backend_dev_by_name(name);
        if (!device) throw Error(moe::format("there is no device '%.80s'", name));
        Twins twins;
        twins.compare_all(device);
        return text_of({{"cpu_twin", twins.comparisons()}});
    });
}

const char* pymoe_mirror(const char* path, const char* folder, uint64_t size, pymoe_progress progress, void* data) {
    return guarded([&] {
        const Index index = read_header(path).index();
        const auto tell = [&](uint64_t done, uint64_t total) {
            if (progress && !progress(done, total, data)) throw std::runtime_error("stopped: run it again to go on");
        };
        const WrittenMirror mirror = write_mirror(system_environment(), index, folder, size ? size : UINT64_MAX, tell);
        return text_of({{"files", mirror.files},
                        {"bytes", mirror.bytes},
                        {"expert_bytes", index.total_bytes()},
                        {"share", mirror.share},
                        {"resumed_bytes", mirror.resumed_bytes}});
    });
}
