#include "conversations/schedule/fairness.h"

#include <algorithm>
#include <climits>

namespace moe {
namespace {

using Phase = SeatRequest::Phase;

bool has_prompt(const SeatRequest& request) {
    return request.phase == Phase::Starting || request.phase == Phase::Prompt;
}

}  // namespace

std::vector<Seat*> Fairness::pick(const std::vector<Seat*>& ready) {
    note(ready);
    const Seat* const leader = choose_leader(ready);
    std::vector<Seat*> alike, picked;
    std::copy_if(ready.begin(), ready.end(), std::back_inserter(alike),
                 [&](const Seat* seat) { return !leader || seat == leader || seat->batches_with(*leader); });
    int oldest_starved = INT_MAX;
    for (const Seat* seat : alike) {
        const Record& record = records_.at(seat);
        if (record.passed_over >= kMostPassedOver) oldest_starved = std::min(oldest_starved, record.request);
    }
    for (Seat* seat : alike) {
        const SeatRequest request = *seat->request();
        if (has_prompt(request) && request.id > oldest_starved) continue;
        records_.at(seat).picked_in = round_;
        picked.push_back(seat);
    }
    return picked;
}

// A prompt that has starved keeps its precedence until it is through.
void Fairness::note(const std::vector<Seat*>& ready) {
    for (const Seat* seat : ready) {
        const SeatRequest request = *seat->request();
        Record& record = records_[seat];
        if (record.request != request.id) {
            record = {request.id};
        } else if (!has_prompt(request)) {
            record.passed_over = 0;
        } else if (record.picked_in == round_ && record.tokens == seat->tokens()) {
            ++record.passed_over;
        }
        record.tokens = seat->tokens();
    }
    ++round_;
}

// One of the last batch, or once that kind has had its run, whichever has waited longest.
const Seat* Fairness::choose_leader(const std::vector<Seat*>& ready) {
    std::vector<const Seat*> working;
    std::copy_if(ready.begin(), ready.end(), std::back_inserter(working),
                 [](const Seat* seat) { return seat->request()->phase != Phase::Following; });
    if (working.empty()) return nullptr;
    const auto waited = [&](const Seat* seat) {
        return std::pair(records_.at(seat).picked_in, records_.at(seat).request);
    };
    const auto [longest, latest] = std::minmax_element(
        working.begin(), working.end(), [&](const Seat* a, const Seat* b) { return waited(a) < waited(b); });
    if (++run_ <= kLongestRun && records_.at(*latest).picked_in + 1 == round_) return *latest;
    run_ = 0;
    return *longest;
}

}  // namespace moe
