// The CPU's share of a card's matmul.
#include "engine/stream/streamer.h"

namespace moe {
namespace {

constexpr int kMostThreads = 16;  // more find no more of the memory's bandwidth

// The rest are left to the predictor, and to the reader if the tier is so small that tokens need it.
int threads_for(int cores, bool reads) {
    return std::min(cores * (reads ? 5 : 7) / 8, kMostThreads);
}

}  // namespace

const std::vector<int32_t>& Streamer::cpu_share(Parts parts) {
    shared_parts_ = parts;
    shared_.clear();
    shared_places_.clear();
    for (const Lease::InRam& each : cache_.lease().in_ram) {
        if (failed_ || !visit_.cpu_helps || parts.first >= each.first_sent) continue;
        shared_.push_back(each.expert);
        shared_places_.push_back(each.place);
    }
    return shared_;
}

void Streamer::start_cpu_share(Crew::Task task) {
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    attempt([&] {
        if (!crew_)
            crew_.emplace(environment_, index_.experts * kMaxParts,
                          threads_for(environment_.cores(), !supply_.holds_all(layout_.bank_of_layer[visit_.layer])));
        crew_->begin(task, supply_.bytes(visit_.layer, shared_parts_.first));
        for (int part = shared_parts_.first; part < shared_parts_.end; ++part) {
            for (int position = 0; position < int(shared_.size()); ++position)
                has_landed(position, part) ? give_to_crew(position, part) : landing_.push_back({position, part});
        }
    });
}

bool Streamer::has_landed(int position, int part) const {
    const RamTier::Place& place = *shared_places_[position];
    return place.parts[part].state == Read::State::Ready && place.bus->has_landed(place.filled_by);
}

void Streamer::give_to_crew(int position, int part) {
    const uint64_t start = environment_.now_ns();
    const uint8_t* const weights = supply_.require(*shared_places_[position], part, impatient_);
    stats_.wait_ns += environment_.now_ns() - start;
    const Part& own = index_.layers[visit_.layer].parts[part];
    const int64_t rows = own.tensor.shape[1];
    crew_->add({position, part, weights, int32_t(rows), own.bytes / rows});
}

bool Streamer::finish_cpu_share() {
    if (untold_) {
        const Stopwatch stopwatch(environment_, stats_.remap_ns);
        tell_prefetcher();
    }
    if (!landing_.empty()) look_ahead();  // free while we wait
    const Stopwatch stopwatch(environment_, stats_.remap_ns);
    const auto compute = [&](const auto& work) {
        const Stopwatch waiting(environment_, stats_.wait_ns);
        const Stopwatch for_the_cpu(environment_, stats_.cpu_wait_ns);
        work();
    };
    for (const auto& landing : landing_) {
        attempt([&] {
            if (!has_landed(landing.first, landing.second)) compute([&] { crew_->help(); });
            give_to_crew(landing.first, landing.second);
        });
    }
    landing_.clear();
    Crew::Effort effort;
    if (crew_ && !shared_.empty()) compute([&] { effort = crew_->finish(); });
    shared_.clear();
    stats_.cpu_bytes += effort.bytes;
    stats_.cpu_ns += effort.ns;
    if (effort.bytes) cache_.split().computed(effort.bytes, effort.ns, environment_.now_ns());
    if (shared_parts_.end == supply_.parts(visit_.layer)) cache_.split().layer_ended(environment_.now_ns());
    return !failed_;
}

}  // namespace moe
