// The classic policies that evict the lowest rank: LFU, LRU-2 and Belady's bound.
#include <set>
#include <tuple>

#include "engine/cache/policy/policy.h"

namespace moe {
namespace {

// Ties go to the expert used longest ago.
class Ranked : public Policy {
public:
    explicit Ranked(const Shape& shape) : shape_(shape), entries_(shape.keys()), banks_(shape.capacity.size()) {}

    void use(Key key) override {
        auto node = bank(key).extract(entries_[key]);
        node.value() = touch(key);
        bank(key).insert(std::move(node));
    }

    void admit(Key key) override { bank(key).insert(touch(key)); }
    void remove(Key key) override { bank(key).erase(entries_[key]); }

    Key evict(Key incoming, const Pins& pins) override {
        for (const Entry& entry : bank(incoming)) {
            const Key key = entry.key;
            if (pins[key]) continue;
            remove(key);
            return key;
        }
        return kNoKey;
    }

protected:
    struct Entry {
        int64_t rank = 0, last_use = 0;
        Key key = kNoKey;
        bool operator<(const Entry& other) const {
            return std::tie(rank, last_use) < std::tie(other.rank, other.last_use);
        }
    };

    // The rank after one more use. `before` outlives eviction.
    virtual int64_t rank_after_use(Key key, const Entry& before) = 0;

    void halve_ranks() {
        for (Entry& entry : entries_) entry.rank /= 2;
        for (std::set<Entry>& residents : banks_) {
            std::set<Entry> halved;
            for (const Entry& entry : residents) halved.insert(entries_[entry.key]);
            residents.swap(halved);
        }
    }

    const Shape shape_;

private:
    std::set<Entry>& bank(Key key) { return banks_[shape_.bank_of(key)]; }
    const Entry& touch(Key key) { return entries_[key] = {rank_after_use(key, entries_[key]), ++clock_, key}; }

    std::vector<Entry> entries_;
    std::vector<std::set<Entry>> banks_;
    int64_t clock_ = 0;
};

class Lfu final : public Ranked {
public:
    // Counts halve every `period` tokens, or never if that is 0.
    Lfu(const Shape& shape, int period) : Ranked(shape), period_(period) {}

    void visit(const Visit& visit) override {
        if (period_ == 0 || visit.layer != 0 || (tokens_ += visit.tokens) <= period_) return;
        tokens_ = 1;
        halve_ranks();
    }

private:
    int64_t rank_after_use(Key, const Entry& before) override { return before.rank + 1; }

    const int period_;
    int tokens_ = 0;
};

class Lru2 final : public Ranked {
    using Ranked::Ranked;
    int64_t rank_after_use(Key, const Entry& before) override { return before.last_use; }
};

// Only decoded tokens count, so an expert that a prompt needs next is worth nothing until then.
class Belady final : public Ranked {
public:
    Belady(const Shape& shape, const std::vector<Visit>& future) : Ranked(shape), next_use_(shape.keys(), kNever) {
        for (size_t i = future.size(); i-- > 0;) {
            const Visit& visit = future[i];
            for_each_key(visit, [&](Key key) { later_uses_.push_back(next_use_[key]); });
            for_each_key(visit, [&](Key key) { next_use_[key] = visit.prompt ? kNever : int64_t(i); });
        }
    }

    void visit(const Visit& visit) override {
        size_t first = later_uses_.size();
        for_each_key(visit, [&](Key) { --first; });
        size_t next = first;
        for_each_key(visit, [&](Key key) { next_use_[key] = later_uses_[next++]; });
        later_uses_.resize(first);
    }

private:
    static constexpr int64_t kNever = INT64_MAX;

    template <class Action>
    void for_each_key(const Visit& visit, Action action) const {
        for (int i = 0; i < visit.tokens * visit.top_k; ++i) {
            if (visit.ids[i] >= 0) action(shape_.key(visit.layer, visit.ids[i]));
        }
    }

    int64_t rank_after_use(Key key, const Entry&) override { return -next_use_[key]; }

    std::vector<int64_t> next_use_;
    std::vector<int64_t> later_uses_;  // for every use to come, the one after it; the next visit's are last
};

}  // namespace

std::unique_ptr<Policy> make_lfu(const Shape& shape) {
    return std::make_unique<Lfu>(shape, 0);
}
std::unique_ptr<Policy> make_aging_lfu(const Shape& shape) {
    return std::make_unique<Lfu>(shape, 64);
}
std::unique_ptr<Policy> make_lru2(const Shape& shape) {
    return std::make_unique<Lru2>(shape);
}
std::unique_ptr<Policy> make_belady(const Shape& shape, const std::vector<Visit>& future) {
    return std::make_unique<Belady>(shape, future);
}

}  // namespace moe
