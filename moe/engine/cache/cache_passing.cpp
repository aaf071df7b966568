// Over a RAM tier, a prompt's experts only *pass through* the slots. Each keeps its place, so it needs no write-back.
// When its layer is done it has either earned its slot, or is *spent*, and then the next expert takes that slot.
#include "engine/cache/cache.h"

namespace moe {
namespace {

// To stay, an expert must be expected back within 50 tokens, and this many times as soon as one that has a slot.
constexpr float kLeastHeat = 0.02f, kMargin = 4;

}  // namespace

void Cache::pass_through(Key key) {
    if (supply_.places(shape_.bank_of(key)) == 0 && keys_[key].stay == Stay::Settled) return;
    if (std::exchange(keys_[key].stay, Stay::Passing) == Stay::Passing) return;
    supply_.set_passing(key, true);
    passing_.push_back(key);
}

void Cache::settle(Key key) {
    keys_[key].stay = Stay::Settled;
    supply_.set_passing(key, false);
}

void Cache::judge_passed(int running) {
    const auto is_judged = [&](Key key) { return keys_[key].stay != Stay::Passing; };
    for (const Key key : passing_) {
        const int layer = shape_.layer_of(key);
        if (!is_judged(key) && !is_staged(key) && !keys_[key].held && layer != running) judge_passed_of(layer);
    }
    passing_.erase(std::remove_if(passing_.begin(), passing_.end(), is_judged), passing_.end());
}

// A layer keeps the hottest, up to its share of the bank.
void Cache::judge_passed_of(int layer) {
    const int bank = shape_.bank_of_layer[layer];
    const Key first = shape_.key(layer, 0), end = shape_.key(layer + 1, 0);
    Policy& policy = directory_.policy();
    policy.catch_up();
    heats_.clear();
    for (Key key = first; key < end; ++key) {
        if (directory_.slot_of(key) != kNoSlot)
            heats_.push_back(policy.heat(key) * (keys_[key].stay == Stay::Settled ? kMargin : 1));
    }
    const size_t share = int64_t(directory_.capacity(bank)) * shape_.experts / shape_.keys_in(bank);
    float least = kLeastHeat;
    if (share < heats_.size()) {
        std::nth_element(heats_.begin(), heats_.begin() + share, heats_.end(), std::greater());
        least = std::max(least, heats_[share]);
    }
    std::deque<Key>& spent = spent_[bank];
    for (Key key = first; key < end; ++key) {
        if (keys_[key].stay != Stay::Passing) continue;
        policy.heat(key) > least ? settle(key) : (keys_[key].stay = Stay::Spent, spent.push_back(key));
    }
    // While slots are free, more than a layer's would only hold places that other experts need.
    for (; int(spent.size()) > shape_.experts; spent.pop_front()) {
        if (keys_[spent.front()].stay == Stay::Spent) settle(spent.front());
    }
}

bool Cache::free_a_spent_slot(int bank) {
    for (std::deque<Key>& spent = spent_[bank]; !spent.empty();) {
        const Key key = spent.front();
        spent.pop_front();
        if (keys_[key].stay != Stay::Spent) continue;
        if (directory_.pinned(key)) {
            pass_through(key);
            continue;
        }
        ++stats_.evictions;
        ++stats_.passed_through;
        vacate_slot_of(key);
        return true;
    }
    return false;
}

}  // namespace moe
