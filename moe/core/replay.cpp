#include "core/replay.h"

#include <random>

#include "core/memory.h"
#include "core/streamer.h"

namespace moe {
namespace {

const Cache::Impatience kPatient = [](uint64_t waited) { return waited > 60'000'000'000; };

// Sleeping would overshoot a fraction of a millisecond.
void pretend_to_compute(double ms) {
    for (const uint64_t end = now_ns() + uint64_t(ms * 1e6); now_ns() < end;) std::this_thread::yield();
}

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
    Player(const Index& index, const Trace& trace, const Replay& options, Cache& cache, Stats& stats)
        : index_(index),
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
        cache_.release();
    }

private:
    void prefetch(const Trace::Line* line, const Trace::Line* first, const Trace::Line* end) {
        const auto start = [&](const Trace::Line& target, Trace::Ids ids, uint32_t most) {
            cache_.prefetch(layers_[target.layer], trace_.ids.data() + ids.first, std::min(ids.count, most),
                            Cache::Reason::Guess);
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
        const uint64_t start = now_ns();
        uint64_t waited = 0;
        const int passes = cache_.route(visit);
        for (int part = 0; part < int(index_.layers[visit.layer].parts.size()); ++part) {
            for (int pass = 0; pass < passes; ++pass) {
                for (Slot slot : cache_.acquire(pass, part, kPatient).slots) {
                    if (cache_.arrived(slot, part)) continue;
                    const uint64_t before = now_ns();
                    cache_.wait(slot, part, kPatient);
                    waited += now_ns() - before;
                }
            }
        }
        stats_.wait_ns += waited;
        stats_.remap_ns += now_ns() - start - waited;
    }

    const Index& index_;
    const Trace& trace_;
    const Replay& options_;
    const std::vector<int> layers_;
    Cache& cache_;
    Stats& stats_;
};

}  // namespace

Json replay(const Index& index, const Trace& trace, const Settings& settings, const Replay& options, const Log& log) {
    const Layout layout =
        lay_out(index, std::vector<Placement>(index.layers.size()), *settings.slots, settings.per_layer);
    Stores stores;
    add_host_stores(index, layout, read_host_memory().available, options.lock, log, stores);
    for (const auto& store : stores) {
        while (store->prepare_some()) {
        }
    }
    Stats stats(index.layers.size());
    Cache cache(index, layout, std::move(stores), settings, real_drive(settings.engine, log), stats, log);
    Player player(index, trace, options, cache, stats);

    const std::vector<size_t> starts = trace.token_starts();
    const auto play = [&](size_t token, bool timed) {
        player.play_token(&trace.lines[starts[token]], trace.lines.data() + starts[token + 1], timed);
    };
    const auto is_prompt = [&](size_t token) { return trace.lines[starts[token]].prompt; };
    size_t token = 0;
    while (token + 1 < starts.size() && is_prompt(token)) ++token;
    if (token + 1 == starts.size()) throw Error("the trace has no decoded tokens");
    for (size_t warm = minus(token, options.warm_tokens); warm < token; ++warm) play(warm, false);

    Report before = describe(index, layout, settings, cache.engine(), stats);
    const uint64_t start = now_ns();
    for (; token + 1 < starts.size() && (options.tokens == 0 || int(stats.decode_tokens) < options.tokens); ++token) {
        if (is_prompt(token)) continue;
        play(token, true);
        ++stats.decode_tokens;
    }
    const uint64_t elapsed = now_ns() - start;
    stats.batch_ns = elapsed + uint64_t(before.counter("remap_ms") * 1e6);

    Report report = describe(index, layout, settings, cache.engine(), stats);
    report.device = "CPU";
    for (size_t i = 0; i < report.counters.size(); ++i) report.counters[i].value -= before.counters[i].value;
    const double tokens = stats.decode_tokens;
    return Json()
        .add("tokens", int(tokens))
        .add("tok_s", tokens / elapsed * 1e9)
        .add("stall_ms_per_token", report.counter("wait_ms") / tokens)
        .add("stats", report.json());
}

Json measure_drive(const Shard& shard, const Settings& settings, double seconds, const Log& log) {
    const uint64_t size = round_up(std::max(1u, settings.chunk_bytes), shard.alignment());
    if (shard.size() < size) throw Error(shard.path() + " is smaller than one read");
    std::vector<Read> reads(2 * settings.reads_in_flight);  // so that one is queued whenever one lands
    const Pages memory(reads.size() * size);
    memory.populate(0, memory.size());
    Stats stats;
    Reader reader(real_drive(settings.engine, log), {settings.reads_in_flight, size, nullptr, nullptr}, stats, log);

    std::mt19937_64 random(now_ns());
    const uint64_t start = now_ns();
    for (size_t turn = 0; now_ns() - start < seconds * 1e9; ++turn) {
        Read& read = reads[turn % reads.size()];
        if (!reader.wait(read, 60'000'000'000)) throw Error("a read of " + shard.path() + " stalled for a minute");
        if (read.state == Read::State::Failed) throw Error(read.describe_failure());
        read.shard = &shard;
        read.offset = random() % (shard.size() / size) * size;
        read.bytes = size;
        read.blocks = memory.data() + turn % reads.size() * size;
        read.state = Read::State::Empty;
        reader.want(read, Priority::Demand);
        reader.kick();
    }
    return Json()
        .add("bytes_per_s", stats.bytes_read / double(now_ns() - start) * 1e9)
        .add("engine", reader.engine())
        .add("direct_io", shard.direct());
}

}  // namespace moe
