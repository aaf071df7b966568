// Lists of keys in order of arrival. Lists share their links, so a key is in one of them at most.
#pragma once

#include "engine/cache/policy/policy.h"

namespace moe {

struct KeyLink {
    Key older = kNoKey, newer = kNoKey;
    const void* list = nullptr;
};
using KeyLinks = std::vector<KeyLink>;

// It must not move while it holds keys.
class KeyList {
public:
    explicit KeyList(KeyLinks& links) : links_(links) {}

    int size() const { return size_; }
    bool holds(Key key) const { return links_[key].list == this; }
    Key oldest() const { return oldest_; }

    Key oldest_unpinned(const Pins& pins) const {
        Key key = oldest_;
        while (key != kNoKey && pins[key]) key = links_[key].newer;
        return key;
    }

    void push(Key key) {
        links_[key] = {newest_, kNoKey, this};
        (newest_ == kNoKey ? oldest_ : links_[newest_].newer) = key;
        newest_ = key;
        ++size_;
    }

    // False if the key is not in this list.
    bool remove(Key key) {
        if (!holds(key)) return false;
        const KeyLink link = links_[key];
        (link.older == kNoKey ? oldest_ : links_[link.older].newer) = link.newer;
        (link.newer == kNoKey ? newest_ : links_[link.newer].older) = link.older;
        links_[key] = {};
        --size_;
        return true;
    }

    // Moves the oldest key to another list.
    void pass_oldest_to(KeyList& other) {
        const Key key = oldest_;
        remove(key);
        other.push(key);
    }

private:
    KeyLinks& links_;
    Key oldest_ = kNoKey, newest_ = kNoKey;
    int size_ = 0;
};

}  // namespace moe
