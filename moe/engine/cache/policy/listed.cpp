// The classic policies that keep lists: LRU, segmented LRU, ARC and W-TinyLFU.
#include <algorithm>
#include <deque>
#include <unordered_map>

#include "engine/cache/policy/key_list.h"

namespace moe {
namespace {

// Runs one single-bank policy for each bank.
template <class OneBank>
class Banked final : public Policy {
public:
    explicit Banked(const Shape& shape) : shape_(shape), links_(shape.keys()) {
        for (int capacity : shape.capacity) banks_.emplace_back(links_, capacity);
    }

    void use(Key key) override { bank(key).use(key); }
    void admit(Key key) override { bank(key).admit(key); }
    Key evict(Key incoming, const Pins& pins) override { return bank(incoming).evict(incoming, pins); }
    void remove(Key key) override { bank(key).remove(key); }

private:
    OneBank& bank(Key key) { return banks_[shape_.bank_of(key)]; }

    const Shape shape_;
    KeyLinks links_;
    std::deque<OneBank> banks_;
};

struct Lru {
    KeyList list;

    Lru(KeyLinks& links, int) : list(links) {}
    void admit(Key key) { list.push(key); }
    void remove(Key key) { list.remove(key); }
    void use(Key key) {
        remove(key);
        admit(key);
    }
    Key evict(Key, const Pins& pins) {
        const Key victim = list.oldest_unpinned(pins);
        remove(victim);
        return victim;
    }
};

// A second use moves an expert from probation, a fifth of the slots, to the protected rest.
struct Slru {
    KeyList probation, guarded;
    const int most_guarded;

    Slru(KeyLinks& links, int capacity) : probation(links), guarded(links), most_guarded(capacity * 4 / 5) {}
    void admit(Key key) { probation.push(key); }
    void remove(Key key) { probation.remove(key) || guarded.remove(key); }
    void use(Key key) {
        remove(key);
        guarded.push(key);
        if (guarded.size() > most_guarded) guarded.pass_oldest_to(probation);
    }
    Key coldest(const Pins& pins) const {
        const Key key = probation.oldest_unpinned(pins);
        return key != kNoKey ? key : guarded.oldest_unpinned(pins);
    }
    Key evict(Key, const Pins& pins) {
        const Key victim = coldest(pins);
        remove(victim);
        return victim;
    }
};

// Megiddo and Modha's adaptive replacement cache.
struct Arc {
    KeyList once, often, once_ghosts, often_ghosts;
    const int capacity;
    double once_target = 0;

    Arc(KeyLinks& links, int slots)
        : once(links), often(links), once_ghosts(links), often_ghosts(links), capacity(slots) {}
    void remove(Key key) { once.remove(key) || often.remove(key); }
    void use(Key key) {
        remove(key);
        often.push(key);
    }
    void admit(Key key) {
        (once_ghosts.remove(key) || often_ghosts.remove(key) ? often : once).push(key);
        while (once.size() + once_ghosts.size() > capacity) once_ghosts.remove(once_ghosts.oldest());
        while (once_ghosts.size() + often_ghosts.size() > capacity) often_ghosts.remove(often_ghosts.oldest());
    }
    Key evict(Key incoming, const Pins& pins) {
        const double lost_once = once_ghosts.size(), lost_often = often_ghosts.size();
        if (once_ghosts.holds(incoming)) once_target += std::max(1.0, lost_often / lost_once);
        if (often_ghosts.holds(incoming)) once_target -= std::max(1.0, lost_once / lost_often);
        once_target = std::clamp<double>(once_target, 0, capacity);

        const bool over = once.size() > once_target || (once.size() == once_target && often_ghosts.holds(incoming));
        const Key from_once = once.oldest_unpinned(pins), from_often = often.oldest_unpinned(pins);
        const Key victim = from_often == kNoKey || (over && from_once != kNoKey) ? from_once : from_often;
        remove(victim);
        (victim == from_once ? once_ghosts : often_ghosts).push(victim);
        return victim;
    }
};

// Einziger, Friedman and Manes' W-TinyLFU, with a window of a tenth. Exact counts replace the sketch.
struct TinyLfu {
    KeyList window;
    const int capacity, window_size;
    Slru main;
    std::unordered_map<Key, int> uses;
    int samples = 0;

    TinyLfu(KeyLinks& links, int slots)
        : window(links), capacity(slots), window_size(std::max(1, slots / 10)), main(links, slots - window_size) {}
    void count(Key key) {
        ++uses[key];
        if (++samples < 10 * capacity) return;
        for (auto& entry : uses) entry.second /= 2;
        samples /= 2;
    }
    void remove(Key key) {
        if (!window.remove(key)) main.remove(key);
    }
    void use(Key key) {
        count(key);
        window.remove(key) ? window.push(key) : main.use(key);
    }
    void admit(Key key) {
        count(key);
        window.push(key);
        if (window.size() > window_size) window.pass_oldest_to(main.probation);
    }
    Key evict(Key, const Pins& pins) {
        const Key leaving = window.oldest_unpinned(pins), coldest = main.coldest(pins);
        const bool admitted = leaving == kNoKey || (coldest != kNoKey && uses[leaving] > uses[coldest]);
        remove(admitted ? coldest : leaving);
        return admitted ? coldest : leaving;
    }
};

}  // namespace

std::unique_ptr<Policy> make_lru(const Shape& shape) {
    return std::make_unique<Banked<Lru>>(shape);
}
std::unique_ptr<Policy> make_slru(const Shape& shape) {
    return std::make_unique<Banked<Slru>>(shape);
}
std::unique_ptr<Policy> make_arc(const Shape& shape) {
    return std::make_unique<Banked<Arc>>(shape);
}
std::unique_ptr<Policy> make_tinylfu(const Shape& shape) {
    return std::make_unique<Banked<TinyLfu>>(shape);
}

}  // namespace moe
