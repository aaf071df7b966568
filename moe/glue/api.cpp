// pymoe.h.
#include <algorithm>

#include "core/memory.h"
#include "core/replay.h"
#include "core/simulate.h"
#include "glue/budget.h"
#include "glue/header.h"
#include "glue/model_stream.h"
#include "llama-model.h"
#include "pymoe.h"

using namespace moe;

struct pymoe_trace : Trace {};

namespace {

thread_local std::string last_error;

template <class Producer>
const char* guarded(Producer produce) {
    thread_local std::string result;
    try {
        result = produce();
        return result.c_str();
    } catch (const std::exception& error) {
        last_error = error.what();
        return nullptr;
    }
}

Settings settings_from(const char* const* variables) {
    Settings settings = parse_settings(variables_from(variables));
    if (!settings.slots) throw Error("ONEBIT_MOE_SLOTS is empty: use a count, a share, a size or auto");
    return settings;
}

std::vector<Json> describe_size_classes(const Index& index) {
    std::map<int, std::vector<const Layer*>> classes;
    for (const Layer& layer : index.layers) classes[layer.size_class].push_back(&layer);
    std::vector<Json> described;
    for (const auto& [number, layers] : classes) {
        std::vector<int> blocks;
        std::vector<Json> parts;
        for (const Layer* layer : layers) blocks.push_back(layer->block);
        for (const Part& part : layers[0]->parts) {
            const TensorEntry& t = part.tensor;
            parts.push_back(Json()
                                .add("name", split(t.name, '.')[2])
                                .add("type", ggml_type_name(ggml_type(t.type)))
                                .add("type_id", t.type)
                                .add("columns", t.shape[0])
                                .add("rows", t.shape[1])
                                .add("bytes", part.bytes)
                                .add("shard", t.shard)
                                .add("offset", t.offset));
        }
        described.push_back(
            Json().add("layers", blocks).add("expert_bytes", layers[0]->expert_bytes()).add("parts", parts));
    }
    return described;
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

    Json out;
    out.add("architecture", header.architecture).add("shards", shards).add("context_length", header.context_length);
    out.add("layers", index.layers.size())
        .add("experts", index.experts)
        .add("top_k", index.top_k)
        .add("total_experts", index.total_experts());
    out.add("expert_bytes", index.total_bytes())
        .add("dense_bytes", all - index.total_bytes())
        .add("bytes_per_token", per_token);
    out.add("dense_bytes_per_token", all - index.total_bytes() - tables);
    return out.add("size_classes", describe_size_classes(index)).add("replay_tokens", header.replay_tokens);
}

int count_slots(const Trace& trace, const char* text) {
    const auto budget = parse_budget(text);
    const double experts = double(trace.blocks.size()) * trace.experts;
    if (!budget || budget->unit == Budget::Unit::Auto)
        throw Error(format("'%s' is not a count (1536), a share (25%%) or a size (24G) of slots", text));
    if (budget->unit == Budget::Unit::Bytes && !trace.expert_bytes)
        throw Error("the trace does not give its experts' size: use a count or a share");
    const double count = budget->unit == Budget::Unit::Count   ? budget->amount
                         : budget->unit == Budget::Unit::Share ? budget->amount * experts + 1e-6
                                                               : budget->amount / trace.expert_bytes;
    if (count < 1) throw Error(format("'%s' is less than one slot", text));
    return int(std::min<double>(count, INT32_MAX));
}

}  // namespace

const char* pymoe_error(void) {
    return last_error.c_str();
}

void pymoe_use_variables(const char* const* variables) {
    load_context().variables = variables ? variables_from(variables) : nullptr;
}

void pymoe_expect(const llama_context_params* context) {
    load_context().context = context ? std::optional(*context) : std::nullopt;
}

void pymoe_expect_server(pymoe_server* server) {
    load_context().server = server;
}

void pymoe_warming_up(bool warming) {
    if ((load_context().warming_up += warming ? 1 : -1) == 0)
        for_each_stream([](ModelStream& stream) { stream.streamer->ready(); });
}

const char* pymoe_stats(const llama_model* model) {
    return guarded([&] {
        return model->moe_stream && model->moe_stream->streamer ? model->moe_stream->report().json().text() : "";
    });
}

const char* pymoe_batch_error(const llama_model* model) {
    return guarded([&] {
        if (!model->moe_stream) return std::string();
        const std::lock_guard lock(model->moe_stream->error_mutex);
        return model->moe_stream->batch_error;
    });
}

const char* pymoe_metrics(void) {
    return guarded([] {
        std::string text;
        for_each_stream([&](ModelStream& stream) { text = text.empty() ? stream.report().prometheus() : text; });
        return text;
    });
}

const char* pymoe_check_variables(const char* const* variables) {
    return guarded(
        [&] { return Json().add("auto", settings_from(variables).slots->unit == Budget::Unit::Auto).text(); });
}

const char* pymoe_parse_size(const char* text) {
    return guarded([&] {
        const auto bytes = parse_size(text);
        if (!bytes) throw Error(format("'%s' is not a size: give a unit, as in 512M or 24G", text));
        return Json().add("bytes", *bytes).text();
    });
}

const char* pymoe_host_memory(void) {
    return guarded([] {
        const HostMemory memory = read_host_memory();
        return Json()
            .add("total", memory.total)
            .add("available", memory.available)
            .add("limited", memory.limited)
            .add("usable", usable_host_memory())
            .text();
    });
}

const char* pymoe_inspect(const char* path) {
    return guarded([&] { return inspect(read_header(path)).text(); });
}

const char* pymoe_size_slots(const char* path, const char* slots) {
    return guarded([&] {
        const std::string variable = std::string("ONEBIT_MOE_SLOTS=") + slots;
        const char* variables[] = {variable.c_str(), nullptr};
        const Index index = read_header(path).index();
        const Layout layout =
            lay_out(index, std::vector<Placement>(index.layers.size()), *settings_from(variables).slots, false);
        return Json().add("slots", layout.slots()).add("bytes", layout.bytes()).text();
    });
}

const char* pymoe_plan(const char* path, const char* const* variables, const llama_model_params* model,
                       uint64_t memory) {
    return guarded(
        [&] { return make_plan({shard_paths(path)[0]}, *model, settings_from(variables), memory).json().text(); });
}

const char* pymoe_measure_drive(const char* path, const char* const* variables, double seconds) {
    return guarded([&] { return measure_drive(Shard(path), settings_from(variables), seconds, log_line).text(); });
}

pymoe_trace* pymoe_trace_open(const char* path) {
    pymoe_trace* trace = nullptr;
    guarded([&] {
        trace = new pymoe_trace{read_trace(path)};
        return "";
    });
    return trace;
}

void pymoe_trace_close(pymoe_trace* trace) {
    delete trace;
}

const char* pymoe_trace_summary(const pymoe_trace* trace) {
    return guarded([&] {
        std::vector<std::string> policies;
        for (const PolicyKind& kind : policy_kinds()) policies.push_back(kind.name);
        Json out;
        out.add("layers", trace->blocks.size())
            .add("experts", trace->experts)
            .add("top_k", trace->top_k)
            .add("expert_bytes", trace->expert_bytes);
        out.add("prompt_tokens", trace->count_tokens(true)).add("decode_tokens", trace->count_tokens(false));
        return out.add("predictors", score_predictors(*trace)).add("policies", policies).text();
    });
}

const char* pymoe_trace_routes(const pymoe_trace* trace) {
    return guarded([&] {
        std::vector<std::vector<std::vector<int32_t>>> by_layer(trace->blocks.size());
        for (const Trace::Line& line : trace->lines) {
            const Visit visit = trace->visit(line);
            by_layer[line.layer].emplace_back(visit.ids, visit.ids + visit.top_k);
        }
        return Json().add("by_layer", by_layer).text();
    });
}

const char* pymoe_simulate(const pymoe_trace* trace, const pymoe_simulation* simulation) {
    return guarded([&] {
        const PolicyKind* policy = find_policy(simulation->policy);
        if (!policy) throw Error(format("there is no policy '%s'", simulation->policy));
        const int slots = count_slots(*trace, simulation->slots);
        const Outcome outcome =
            simulate(*trace, *policy, {slots, simulation->warm_tokens, simulation->window, simulation->accepted});
        if (outcome.used == 0) throw Error("the trace has no decoded tokens to count");
        return Json()
            .add("slots", slots)
            .add("hit_rate", 1 - double(outcome.misses) / outcome.used)
            .add("misses_per_token", outcome.misses / outcome.tokens)
            .text();
    });
}

const char* pymoe_replay(const char* path, const pymoe_trace* trace, const char* const* variables,
                         const pymoe_replay_options* o) {
    return guarded([&] {
        const Replay options{Replay::Prefetch(o->prefetch),
                             o->lookahead,
                             o->compute_ms,
                             o->attention_share,
                             o->warm_tokens,
                             o->tokens,
                             o->lock};
        const Settings settings = settings_from(variables);
        if (settings.slots->unit == Budget::Unit::Auto)
            throw Error("a replay needs a count, a share or a size of slots, not auto");
        return replay(read_header(path).index(), *trace, settings, options, log_line).text();
    });
}
