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

// Slots over a RAM tier. Like its compute, its memory and its bus are only pretended.
class PretendCard final : public DeviceStore, public Bus {
public:
    void write(int, int, uint64_t, const uint8_t*, size_t) override {}
    void flush() override {}
    void resize(int) override {}
    void back(int) override {}
    void settle() override {}
    uint8_t* allocate(uint64_t bytes) override {
        Pages& pages = ram_.emplace_back(bytes);
        pages.populate(0, bytes);
        return pages.data();
    }
    void release(uint8_t*) override {}  // a replay lends nothing
    Ticket upload(const std::vector<Move>&) override { return 0; }
    Ticket download(const std::vector<Move>&) override { return 0; }
    void wait(Ticket) override {}

private:
    std::deque<Pages> ram_;
};

class Player {
public:
    Player(Environment& environment, const Index& index, const Trace& trace, const Replay& options, Cache& cache,
           Supply& supply, bool cpu_helps, Stats& stats)
        : environment_(environment),
          index_(index),
          trace_(trace),
          options_(options),
          layers_(match_layers(index, trace)),
          cache_(cache),
          supply_(supply),
          cpu_helps_(cpu_helps),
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
        visit.cpu_helps = cpu_helps_ && !visit.prompt;
        const uint64_t start = environment_.now_ns();
        uint64_t waited = 0;
        const int passes = cache_.route(visit, {});
        cache_.send();
        for (int part = 0; part < int(index_.layers[visit.layer].parts.size()); ++part) {
            for (int pass = 0; pass < passes; ++pass) {
                for (Slot slot : cache_.acquire(pass, part, {}).slots) {
                    if (cache_.arrived(slot, part)) continue;
                    const uint64_t before = environment_.now_ns();
                    cache_.wait(slot, part, {});
                    waited += environment_.now_ns() - before;
                }
            }
            for (const Lease::InRam& each : cache_.lease().in_ram) {
                const Stopwatch stopwatch(environment_, waited);
                supply_.require(*each.place, part, {});
            }
        }
        if (cache_.catch_up()) cache_.write_back();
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
    Supply& supply_;
    const bool cpu_helps_;
    Stats& stats_;
};

}  // namespace

Replayed replay(Environment& environment, const Index& index, const Trace& trace, const Settings& settings,
                const Replay& options, const Log& log) {
    const bool has_tier = settings.ram_bytes.value_or(0) > 0;
    const Layout layout =
        lay_out(index, std::vector(index.layers.size(), Placement{0, !has_tier}), *settings.slots, settings.per_layer);
    const uint64_t available = environment.memory().takeable();
    if (has_tier && std::min(*settings.ram_bytes, index.total_bytes()) > available)
        throw Error(format("ONEBIT_MOE_RAM asks for more than the %s that is available: lower it",
                           format_size(available).c_str()));
    Stores stores = make_host_stores(index, layout, available, options.lock, log);
    const auto card = std::make_shared<PretendCard>();
    for (BankStore& store : stores) {
        if (has_tier) store = {nullptr, card, card, false, true};
        while (store.host && store.host->prepare_some()) {
        }
    }
    Stats stats(index.layers.size());
    Supply supply(environment, index, layout, stores, settings, open_mirrors(environment, index, {}, settings, log),
                  stats, log);
    Cache cache(layout.shape(index), make_policy(settings.policy, layout.shape(index)), supply, stats,
                settings.cpu_share.value_or(1));
    Player player(environment, index, trace, options, cache, supply, has_tier && settings.cpu_share != 0, stats);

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

    Report report = describe(index, layout, settings, cache, stats);
    report.device = has_tier ? "a pretended card" : "CPU";
    for (size_t i = 0; i < before.size(); ++i) report.counters[i].value -= before[i].value;
    return {elapsed, report};
}

}  // namespace moe
