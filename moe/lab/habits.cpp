#include "lab/habits.h"

#include <map>
#include <utility>

#include "lab/simulate.h"

namespace moe {
namespace {

// Over the trace's runs of that many tokens.
double used_by(const Trace& trace, const std::vector<size_t>& starts, size_t tokens) {
    std::vector<size_t> last_run(trace.blocks.size() * trace.experts);
    size_t runs = 0, used = 0;
    for (size_t first = 0; first + tokens < starts.size(); first += tokens) {
        ++runs;
        for (size_t line = starts[first]; line < starts[first + tokens]; ++line) {
            const Visit visit = trace.visit(trace.lines[line]);
            for (const int32_t* id = visit.ids; id != visit.ids + visit.top_k; ++id)
                used += *id >= 0 && std::exchange(last_run[visit.layer * trace.experts + *id], runs) != runs;
        }
    }
    return std::max(1.0, double(used)) / runs / last_run.size();
}

}  // namespace

Habits habits_of(const Trace& trace) {
    const auto missed = [&trace, known = std::map<int, double>()](double share) mutable {
        const int slots = std::max(1, int(share * trace.blocks.size() * trace.experts));
        if (share >= 1 || known.count(slots)) return share >= 1 ? 0 : known[slots];
        const int warm = trace.count_tokens(true) ? 0 : trace.count_tokens(false) / 4;
        const Outcome outcome = simulate(trace, kDefaultPolicy, {slots, warm});
        if (outcome.used == 0) throw Error("the trace has no decoded tokens");
        return known[slots] = double(outcome.misses) / outcome.used;
    };
    // Past the trace's end, it goes on as the usual curve would.
    const auto used = [&trace, starts = trace.token_starts()](double tokens) {
        const size_t seen = std::clamp<size_t>(size_t(tokens), 1, starts.size() - 1);
        const double share = used_by(trace, starts, seen), active = double(trace.top_k) / trace.experts;
        return seen + 1 > tokens ? share : Habits::used_share(tokens * active, Habits::spread_of(seen * active, share));
    };
    return {missed, used};
}

}  // namespace moe
