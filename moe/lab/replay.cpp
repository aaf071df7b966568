#include "lab/replay.h"

#include "engine/io/mirrors.h"
#include "engine/os/memory.h"
#include "engine/stream/streamer.h"

namespace moe {
namespace {

std::vector<int> match_layers(const Index& index, const Trace& trace) {
    std::vector<int> layers;
    for (int block : trace.blocks) {
        layers.push_back(index.layer_of_block(block));
        if (layers.back() < 0)
            throw Error(format("the trace is not this model's: the model has no experts in layer %d", block));
        if (trace.experts > index.layers[layers.back()].experts) {
            throw Error(format("the trace is not this model's: it has %d experts a layer, the model %d", trace.experts,
                               index.layers[layers.back()].experts));
        }
    }
    return layers;
}

class Player {
public:
    Player(Environment& environment, const Index& index, const Trace& trace, const Replay& options, Cache& cache,
           Stats& stats)
        : environment_(environment),
          index_(index),
          trace_(trace),
          options_(options),
          layers_(match_layers(index, trace)),
          cache_(cache),
          stats_(stats) {}

    void play_token(const Trace::Line* first, const Trace::Line* end, bool timed) {
        const double layer_ms = timed ? options_.compute_ms / (end - first) : 0;
        for (const Trace::Line* line = first; line != end; ++line) {
            if (timed) prefetch(line, first, end);
            pretend_to_compute(layer_ms * options_.attention_share);
            fetch(*line);
            pretend_to_compute(layer_ms * (1 - options_.attention_share));
        }
        cache_.release(true);
    }

private:
    // Sleeping would overshoot a fraction of a millisecond.
    void pretend_to_compute(double ms) {
        const auto ns = uint64_t(ms * kMillisecond);
        if (ns > 0) never_->wait([] { return false; }, ns, ns);
    }

    void prefetch(const Trace::Line* line, const Trace::Line* first, const Trace::Line* end) {
        const auto start = [&](const Trace::Line& target, Trace::Ids ids, uint32_t most) {
            const auto guesses = trace_.ids.begin() + ids.first;
            cache_.prefetch(layers_[target.layer], {guesses, guesses + std::min(ids.count, most)}, Cache::Reason::Guess,
                            {cache_.now(), int(&target - line) + 1});
        };
        if (options_.prefetch == Replay::Prefetch::Oracle) {
            for (const Trace::Line* later = first; line == first && later != end; ++later)
                start(*later, later->route, UINT32_MAX);
        } else if (options_.prefetch != Replay::Prefetch::None && line + options_.lookahead - 1 < end) {
            const Trace::Line& target = line[options_.lookahead - 1];
            start(target, target.predicted[options_.lookahead - 1],
                  target.route.count * (options_.prefetch == Replay::Prefetch::TopK ? 1 : 2));
        }
    }

    void fetch(const Trace::Line& line) {
        Visit visit = trace_.visit(line);
        visit.layer = layers_[visit.layer];
        const uint64_t start = environment_.now_ns();
        uint64_t waited = 0;
        const int passes = cache_.route(visit, {});
        for (int part = 0; part < int(index_.layers[visit.layer].parts.size()); ++part) {
            for (int pass = 0; pass < passes; ++pass) {
                for (Slot slot : cache_.acquire(pass, part, {}).slots) {
                    if (cache_.arrived(slot, part)) continue;
                    const uint64_t before = environment_.now_ns();
                    cache_.wait(slot, part, {});
                    waited += environment_.now_ns() - before;
                }
            }
        }
        stats_.wait_ns += waited;
        stats_.remap_ns += environment_.now_ns() - start;
    }

    Environment& environment_;
    const std::unique_ptr<Signal> never_ = environment_.make_signal();
    const Index& index_;
    const Trace& trace_;
    const Replay& options_;
    const std::vector<int> layers_;
    Cache& cache_;
    Stats& stats_;
};

}  // namespace

Replayed replay(Environment& environment, const Index& index, const Trace& trace, const Settings& settings,
                const Replay& options, const Log& log) {
    const Layout layout =
        lay_out(index, std::vector<Placement>(index.layers.size()), *settings.slots, settings.per_layer);
    const Stores stores = make_host_stores(index, layout, environment.memory().takeable(), options.lock, log);
    for (const BankStore& store : stores) {
        while (store.host->prepare_some()) {
        }
    }
    Stats stats(index.layers.size());
    Supply supply(environment, index, layout, stores, settings, open_mirrors(environment, index, {}, settings, log),
                  stats, log);
    Cache cache(layout.shape(index), make_policy(settings.policy, layout.shape(index)), supply, stats);
    Player player(environment, index, trace, options, cache, stats);

    const std::vector<size_t> starts = trace.token_starts();
    const auto play = [&](size_t token, bool timed) {
        player.play_token(&trace.lines[starts[token]], trace.lines.data() + starts[token + 1], timed);
    };
    const auto is_prompt = [&](size_t token) { return trace.lines[starts[token]].prompt; };
    size_t token = 0;
    while (token + 1 < starts.size() && is_prompt(token)) ++token;
    if (token + 1 == starts.size()) throw Error("the trace has no decoded tokens");
    for (size_t warm = minus(token, options.warm_tokens); warm < token; ++warm) play(warm, false);

    const std::vector<Figure> before = stats.figures();
    const uint64_t start = environment.now_ns(), remap_before = stats.remap_ns;
    for (; token + 1 < starts.size() && (options.tokens == 0 || int(stats.decode_tokens) < options.tokens); ++token) {
        if (is_prompt(token)) continue;
        play(token, true);
        ++stats.decode_tokens;
    }
    const uint64_t elapsed = environment.now_ns() - start;
    stats.between_ns += minus(elapsed, stats.remap_ns - remap_before);

    Report report = describe(index, layout, settings, supply, stats);
    report.device = "CPU";
    for (size_t i = 0; i < before.size(); ++i) report.counters[i].value -= before[i].value;
    return {elapsed, report};
}

}  // namespace moe
