// Lets uploads and downloads run in two lanes, and look to the caller as if each call came after the one before.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <map>

#include "include/copy_queue.h"

namespace moe {

class CopyOrder {
public:
    // The number of each lane's last finished call, which wraps.
    using Finished = std::array<uint32_t, 2>;
    struct Queued {
        uint64_t ticket;
        int lane;
        uint32_t number;
        bool after_the_other;  // it shares memory with a call in the other lane, and must wait for all of those
    };

    static uintptr_t own_address(const ggml_tensor* tensor) { return uintptr_t(tensor->data); }

    // One thread at a time. `address_of` a tensor must differ from every other's, and from the host's.
    template <class Address = decltype(&own_address)>
    Queued add(const ggml_copy* copies, size_t count, bool to_device, Finished finished,
               Address address_of = own_address) {
        const int lane = to_device;
        Lane &own = lanes_[lane], &other = lanes_[!lane];
        for (int i = 0; i < 2; ++i) {
            if (finished[i] == lanes_[i].calls) lanes_[i].in_use.clear();
        }
        bool shares = false;
        for (const ggml_copy* copy = copies; copy != copies + count; ++copy) {
            for (const uintptr_t start : {address_of(copy->tensor) + copy->offset, uintptr_t(copy->host)}) {
                shares = shares || other.uses(start, start + copy->bytes);
                own.use(start, start + copy->bytes);
            }
        }
        if (shares) other.in_use.clear();
        ++own.calls;
        const uint64_t ticket = 2 * ++last_ + lane;
        calls_until_[last_ % kRemembered] = uint64_t(lanes_[1].calls) << 32 | lanes_[0].calls;
        return {ticket, lane, own.calls, shares};
    }

    // Whether that call and all before it are. From any thread.
    bool is_done(uint64_t ticket, Finished finished) {
        if (ticket <= known_done_) return true;
        if (calls_left(ticket, 0, finished) || calls_left(ticket, 1, finished)) return false;
        known_done_ = ticket;  // a race can only lower it
        return true;
    }

    // The same for its own lane alone.
    bool has_landed(uint64_t ticket, Finished finished) {
        return is_done(ticket, finished) || calls_left(ticket, ticket % 2, finished) == 0;
    }

    // Of that lane's, up to the ticket, or up to a later one if it is very old.
    uint32_t calls_left(uint64_t ticket, int lane, Finished finished) const {
        return std::max(0, int32_t(uint32_t(calls_until_[ticket / 2 % kRemembered] >> 32 * lane) - finished[lane]));
    }

private:
    static constexpr size_t kRemembered = 1 << 14;

    struct Lane {
        // By start. Ranges that meet are joined, so only one can reach across an address.
        std::map<uintptr_t, uintptr_t> in_use;
        uint32_t calls = 0;

        bool uses(uintptr_t start, uintptr_t end) const {
            const auto after = in_use.lower_bound(end);
            return after != in_use.begin() && std::prev(after)->second > start;
        }
        void use(uintptr_t start, uintptr_t end) {
            while (uses(start, end)) {
                const auto met = std::prev(in_use.lower_bound(end));
                start = std::min(start, met->first);
                end = std::max(end, met->second);
                in_use.erase(met);
            }
            in_use[start] = end;
        }
    };

    Lane lanes_[2];
    uint64_t last_ = 0;
    std::atomic<uint64_t> known_done_{0}, calls_until_[kRemembered] = {};
};

}  // namespace moe
