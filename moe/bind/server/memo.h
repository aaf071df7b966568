// Agents resend everything with each request, so what was worked out or logged for it is remembered.
#pragma once

#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "log.h"

namespace moe {

// Keeps only a hash of each key, and starts afresh when it is full.
template <typename Value>
class Memo {
public:
    std::optional<Value> find(const std::string& key) {
        const std::lock_guard lock(mutex_);
        const auto found = values_.find(std::hash<std::string>()(key));
        return found == values_.end() ? std::nullopt : std::optional(found->second);
    }

    // False if the key was there.
    bool add(const std::string& key, Value value) {
        const std::lock_guard lock(mutex_);
        if (values_.size() >= kCapacity) values_.clear();
        return values_.emplace(std::hash<std::string>()(key), std::move(value)).second;
    }

private:
    static constexpr size_t kCapacity = 1 << 14;
    std::mutex mutex_;
    std::unordered_map<size_t, Value> values_;
};

inline bool first_time(const std::string& event) {
    static Memo<bool> seen;
    return seen.add(event, true);
}

// `subject` tells apart the things that get the same line.
inline void warn_once(const std::string& line, const std::string& subject = "") {
    if (first_time(line + subject)) LOG_WRN("request: %s\n", line.c_str());
}

}  // namespace moe
