// pymoe.h: the tools that take a trace.
#include "bind/api/guarded.h"
#include "bind/llama/header.h"
#include "bind/llama/model_stream.h"
#include "bind/llama/plan/speed_json.h"
#include "engine/base/json.h"
#include "lab/habits.h"
#include "lab/replay.h"
#include "lab/simulate.h"
#include "platform/platform.h"

#include "include/pymoe.h"

using namespace moe;

struct pymoe_trace : Trace {};

namespace {

int count_slots(const Trace& trace, const char* text) {
    const auto budget = parse_budget(text);
    const double experts = double(trace.blocks.size()) * trace.experts;
    if (!budget || budget->unit == Budget::Unit::Auto)
        throw Error(moe::format("'%s' is not a count (1536), a share (25%%) or a size (24G) of slots", text));
    if (budget->unit == Budget::Unit::Bytes && !trace.expert_bytes)
        throw Error("the trace does not give its experts' size: use a count or a share");
    const double count = budget->unit == Budget::Unit::Count   ? budget->amount
                         : budget->unit == Budget::Unit::Share ? budget->amount * experts + 1e-6
                                                               : budget->amount / trace.expert_bytes;
    if (count < 1) throw Error(moe::format("'%s' is less than one slot", text));
    return int(std::min<double>(count, INT32_MAX));
}

}  // namespace

pymoe_trace* pymoe_trace_open(const char* path) {
    pymoe_trace* trace = nullptr;
    guarded([&] {
        trace = new pymoe_trace{read_trace(system_environment(), path)};
        return "";
    });
    return trace;
}

void pymoe_trace_close(pymoe_trace* trace) {
    delete trace;
}

const char* pymoe_trace_summary(const pymoe_trace* trace) {
    return guarded([&] {
        Json policies = Json::array(), predictors = Json::array();
        for (const PolicyKind& kind : kPolicyKinds) policies.push_back(kind.name);
        for (const PredictorScore& score : score_predictors(*trace))
            predictors.push_back({{"predictor", score.name}, {"recall", score.recall}, {"waste", score.waste}});
        return text_of({{"layers", trace->blocks.size()},
                        {"experts", trace->experts},
                        {"top_k", trace->top_k},
                        {"expert_bytes", trace->expert_bytes},
                        {"prompt_tokens", trace->count_tokens(true)},
                        {"decode_tokens", trace->count_tokens(false)},
                        {"predictors", predictors},
                        {"policies", policies}});
    });
}

const char* pymoe_trace_routes(const pymoe_trace* trace) {
    return guarded([&] {
        std::vector<std::vector<std::vector<int32_t>>> by_layer(trace->blocks.size());
        for (const Trace::Line& line : trace->lines) {
            const Visit visit = trace->visit(line);
            by_layer[line.layer].emplace_back(visit.ids, visit.ids + visit.top_k);
        }
        return text_of({{"by_layer", by_layer}});
    });
}

const char* pymoe_simulate(const pymoe_trace* trace, const pymoe_simulation* simulation) {
    return guarded([&] {
        const PolicyKind* policy = find_policy(simulation->policy);
        if (!policy) throw Error(moe::format("there is no policy '%s'", simulation->policy));
        const int slots = count_slots(*trace, simulation->slots);
        const Outcome outcome =
            simulate(*trace, *policy,
                     {slots, simulation->warm_tokens, simulation->window, simulation->accepted, simulation->cpu_share});
        if (outcome.used == 0) throw Error("the trace has no decoded tokens to count");
        return text_of({{"slots", slots},
                        {"hit_rate", 1 - double(outcome.misses) / outcome.used},
                        {"misses_per_token", outcome.misses / outcome.tokens},
                        {"admitted", outcome.admitted}});
    });
}

const char* pymoe_estimate(const char* described, double drive_rate, const pymoe_trace* trace) {
    return guarded([&] {
        using Like = Habits::Like;
        const Demand demand = parse_demand(Json::parse(described));
        const auto speed = [&](const Habits& habits) {
            Json json = describe(estimate_speed(demand, drive_rate, habits));
            json["missed"] = demand.parts.empty() ? 0 : habits.missed(demand.parts[0].at_hand);
            return json;
        };
        const Json traced = trace ? speed(habits_of(*trace)) : Json();
        const auto like = [&](Like kind) { return trace ? traced : speed(Habits::of(kind, demand.active)); };
        return text_of({{"slow", like(Like::Worst)}, {"usual", like(Like::Usual)}, {"fast", like(Like::Best)}});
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
        const Settings settings = streaming_settings(variables);
        if (settings.slots->unit == Budget::Unit::Auto)
            throw Error("a replay needs a count, a share or a size of slots, not auto");
        const auto [elapsed_ns, report] =
            replay(system_environment(), read_header(path).index(), *trace, settings, options, log_line);
        const double tokens = report.counter("decode_tokens");
        return text_of({{"tokens", int(tokens)},
                        {"tok_s", tokens / elapsed_ns * kSecond},
                        {"stall_ms_per_token", report.counter("wait_ms") / tokens},
                        {"stats", report}});
    });
}
