#include "engine/cache/split.h"

#include <utility>

namespace moe {
namespace {

constexpr double kAssumedCpuRate = 40, kAssumedBusRate = 20, kAssumedBytes = 4 * MiB;
constexpr double kFading = 0.985, kStaleFading = 0.5;
constexpr uint64_t kFreshNs = 50 * kMillisecond;
constexpr int kTriesApart = 200;  // in lengths of the last one
// The host's time to start an upload, and the card's to take the CPU's sums and send the next inputs back.
constexpr double kSubmitNs = 6 * kMicrosecond, kTripNs = 15 * kMicrosecond;
constexpr double kGapFading = 0.9;
constexpr uint64_t kLongestGapNs = kMillisecond;  // a longer one lies between two tokens

}  // namespace

Rate::Rate(double assumed) : bytes_(kAssumedBytes), ns_(kAssumedBytes / assumed) {}

void Rate::note(uint64_t bytes, uint64_t ns, uint64_t now) {
    const double fading = is_stale(now) ? kStaleFading : kFading;
    bytes_ = fading * bytes_ + bytes;
    ns_ = fading * ns_ + std::max<uint64_t>(ns, 1);
    stale_at_ = now + std::clamp(kTriesApart * ns, kFreshNs, 10 * kSecond);
}

BusClock::BusClock() : rate_(kAssumedBusRate) {}

double BusClock::backlog_ns(Bus& bus, uint64_t now) const {
    if (bus.has_landed(last_.ticket)) return 0;
    return std::max(kSubmitNs, rate_.ns_for(last_.bytes) - double(now - last_.since));
}

BusClock::Run BusClock::upload(Bus& bus, const std::vector<Bus::Move>& moves, uint64_t bytes,
                               Environment& environment) {
    if (bus.has_landed(last_.ticket)) last_ = {0, environment.now_ns(), 0};
    last_.ticket = bus.upload(moves);
    last_.bytes += bytes;
    if (last_.ticket == 0) landed(Run(last_), environment.now_ns());  // this thread has copied them itself
    return last_;
}

void BusClock::landed(const Run& run, uint64_t now) {
    rate_.note(run.bytes, now - run.since, now);
}

Split::Split(std::optional<double> share) : share_(share), cpu_(kAssumedCpuRate) {}

bool Split::offers(bool in_ram, const Rate& bus, uint64_t now) {
    if (!share_) return in_ram || cpu_.ns_for(1) < 2 * bus.ns_for(1) || cpu_.is_stale(now);
    const bool is_due = (owed_ += *share_) >= 0.5;
    owed_ -= is_due;
    return is_due;
}

// The card needs all of a layer's first parts before any of the last.
double Split::time_of(const Load& load, const Rate& bus, Choice choice) const {
    const double first = load.first_bytes, last = load.last_bytes;
    const int firsts_on_cpu = load.in_ram + load.landing - choice.whole,
              lasts_on_cpu = firsts_on_cpu - choice.last_only;
    const auto upload = [&](double bytes) { return bytes > 0 ? load.backlog_ns + bus.ns_for(bytes) : 0; };
    const double firsts = std::max(
        {upload(choice.whole * first), cpu_.ns_for(firsts_on_cpu * first), load.drive_ns * first / (first + last)});
    const double all =
        std::max({upload(choice.whole * (first + last) + choice.last_only * last),
                  firsts + (lasts_on_cpu ? kTripNs + cpu_.ns_for(lasts_on_cpu * last) : 0), load.drive_ns});
    return all + kSubmitNs * ((choice.whole > 0) + (choice.whole + choice.last_only > 0));
}

Split::Choice Split::choose(const Load& load, const Rate& bus, uint64_t now) {
    if (const uint64_t ended = std::exchange(ended_at_, 0); ended && now - ended < kLongestGapNs)
        gap_ns_ = kGapFading * gap_ns_ + (1 - kGapFading) * (now - ended);
    // Neither is left out for good on the strength of an old measurement.
    const int most = share_ ? 0 : std::min(load.in_ram - cpu_.is_stale(now), load.unpinned_slots);
    const int least = most > 0 && load.landing == 0 && bus.is_stale(now);
    Choice best{least, 0};
    double shortest = time_of(load, bus, best);
    for (int whole = least; whole <= most; ++whole) {
        const int most_lasts = std::max(0, std::min(share_ ? 0 : load.in_ram, load.free_slots) - whole);
        for (int last_only = 0; last_only <= most_lasts; ++last_only) {
            const double time = time_of(load, bus, {whole, last_only});
            if (time >= shortest) continue;
            shortest = time;
            best = {whole, last_only};
        }
    }
    ends_at_ = now + uint64_t(shortest);
    return best;
}

}  // namespace moe
