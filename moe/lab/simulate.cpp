#include "lab/simulate.h"

#include <algorithm>
#include <utility>

#include "engine/cache/cache.h"

namespace moe {
namespace {

struct Schedule {
    std::vector<Visit> visits;
    std::vector<std::vector<int32_t>> merged_ids;
    double decoded_tokens = 0;
};

void add_window(const Trace& trace, const size_t* starts, int tokens, Schedule& schedule) {
    std::vector<std::vector<int32_t>> by_layer(trace.blocks.size());
    for (size_t i = starts[0]; i < starts[tokens]; ++i) {
        const Visit visit = trace.visit(trace.lines[i]);
        by_layer[visit.layer].insert(by_layer[visit.layer].end(), visit.ids, visit.ids + visit.top_k);
        by_layer[visit.layer].resize(round_up(by_layer[visit.layer].size(), trace.top_k), -1);
    }
    for (size_t layer = 0; layer < by_layer.size(); ++layer) {
        if (by_layer[layer].empty()) continue;
        const auto& ids = schedule.merged_ids.emplace_back(std::move(by_layer[layer]));
        schedule.visits.push_back({int(layer), ids.data(), trace.top_k, int(ids.size()) / trace.top_k, false});
    }
}

Schedule make_schedule(const Trace& trace, const Simulation& simulation) {
    Schedule schedule;
    const std::vector<size_t> starts = trace.token_starts();
    const int tokens = int(starts.size()) - 1;
    int warmed = 0;
    double credit = 0;
    for (int token = 0; token < tokens;) {
        const bool warming = trace.lines[starts[token]].prompt || warmed++ < simulation.warm_tokens;
        if (warming || simulation.window == 1) {
            for (size_t i = starts[token]; i < starts[token + 1]; ++i) {
                schedule.visits.push_back(trace.visit(trace.lines[i]));
                schedule.visits.back().prompt = warming;
            }
            ++token;
            continue;
        }
        int window = 1;
        while (window < simulation.window && token + window < tokens && !trace.lines[starts[token + window]].prompt)
            ++window;
        add_window(trace, &starts[token], window, schedule);
        const int advance = std::clamp(int(credit += simulation.accepted), 1, window);
        credit -= int(credit);
        token += advance;
    }
    schedule.decoded_tokens = std::max(0, trace.count_tokens(false) - simulation.warm_tokens);
    return schedule;
}

Shape make_shape(const Trace& trace, int slots, bool per_layer) {
    const int layers = int(trace.blocks.size()), banks = per_layer ? layers : 1;
    Shape shape{trace.experts, trace.top_k, {}, {}};
    slots = std::min(slots, layers * trace.experts);
    for (int layer = 0; layer < layers; ++layer) shape.bank_of_layer.push_back(layer % banks);
    for (int bank = 0; bank < banks; ++bank) shape.capacity.push_back(slots / banks + (bank < slots % banks));
    return shape;
}

}  // namespace

Outcome simulate(const Trace& trace, const PolicyKind& policy, const Simulation& simulation) {
    const Schedule schedule = make_schedule(trace, simulation);
    const Shape shape = make_shape(trace, simulation.slots, policy.per_layer);
    Stats stats(shape.layers());
    Supply supply(shape, stats);
    Cache cache(shape, make_policy(policy, shape, &schedule.visits), supply, stats, simulation.cpu_share);
    Outcome outcome;
    outcome.tokens = schedule.decoded_tokens;
    const auto admitted = [&] { return stats.misses - stats.cpu_computed + stats.promoted; };
    for (Visit visit : schedule.visits) {
        const uint64_t hits = stats.hits, misses = stats.misses, admitted_before = admitted();
        visit.cpu_helps = simulation.cpu_share > 0 && !visit.prompt;
        const int passes = cache.route(visit, {});
        for (int pass = 0; pass < passes; ++pass) cache.acquire(pass, 0, {});
        if (visit.prompt) continue;
        if (visit.cpu_helps) cache.catch_up();
        outcome.used += stats.hits - hits + stats.misses - misses;
        outcome.misses += stats.misses - misses;
        outcome.admitted += admitted() - admitted_before;
    }
    return outcome;
}

std::vector<PredictorScore> score_predictors(const Trace& trace) {
    struct Score {
        const char* name;
        int source, widths;
        double needed = 0, guessed = 0, right = 0;
    };
    Score scores[] = {{"previous token", -1, 1},
                      {"one ahead, k", 0, 1},
                      {"one ahead, 2k", 0, 2},
                      {"two ahead, k", 1, 1},
                      {"two ahead, 2k", 1, 2}};
    std::vector<Trace::Ids> previous(trace.blocks.size());
    for (const Trace::Line& line : trace.lines) {
        const int32_t* route = &trace.ids[line.route.first];
        for (Score& score : scores) {
            const Trace::Ids guess = score.source < 0 ? previous[line.layer] : line.predicted[score.source];
            if (line.prompt || guess.count == 0) continue;
            const uint32_t count = std::min(guess.count, score.widths * line.route.count);
            score.needed += line.route.count;
            score.guessed += count;
            for (uint32_t i = 0; i < count; ++i)
                score.right += std::count(route, route + line.route.count, trace.ids[guess.first + i]);
        }
        previous[line.layer] = line.route;
    }
    std::vector<PredictorScore> rows;
    for (const Score& score : scores) {
        if (score.needed == 0) continue;
        rows.push_back({score.name, score.right / score.needed, 1 - score.right / score.guessed});
    }
    return rows;
}

}  // namespace moe
