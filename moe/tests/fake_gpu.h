// A GPU's slots and bus. A copy happens as late as the contract allows, and one call's go in reverse.
#pragma once

#include <cstring>
#include <deque>
#include <mutex>

#include "engine/cache/store.h"
#include "engine/os/environment.h"

namespace moe::test {

// What a GPU's banks share. Without a rate its copies take no time, and none is done before it is waited for.
struct FakeWire {
    Environment* environment = nullptr;
    double gb_per_s = 0;

    std::mutex mutex;
    std::deque<std::pair<uint64_t, std::function<void()>>> calls;  // each with the time of its end
    Bus::Ticket done = 0;
    uint64_t free_at = 0;
    int own_waits = 0;  // that took time. Only reads into the tier and the CPU's share wait like that
};

class FakeGpu final : public DeviceStore, public Bus {
public:
    FakeGpu(const Layer& like, int slots, std::shared_ptr<FakeWire> wire = std::make_shared<FakeWire>(),
            int binding_slots = kMaxExperts)
        : wire_(std::move(wire)), each_(binding_slots) {
        for (const Part& part : like.parts) parts_.emplace_back(slots, std::vector<uint8_t>(part.bytes));
    }

    const uint8_t* data(int slot, int part) const { return parts_[part][slot].data(); }
    std::atomic<bool> lost{false};

    void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) override {
        if (lost) throw std::runtime_error("the device is lost");
        const std::lock_guard lock(mutex_);
        writes_.emplace_back(&parts_[part][slot][at], std::vector(data, data + size));
    }

    void flush() override {
        const std::lock_guard lock(mutex_);
        land_writes();
    }

    int binding_slots() const override { return each_; }
    void resize(int slots) override {
        settle();
        if (slots > most_slots) throw Error("the device has no room");
        const int kept = slots == this->slots() ? slots : std::min(slots, this->slots()) / each_ * each_;
        most_at_once = std::max(most_at_once, this->slots() + slots - kept);
        for (auto& part : parts_) {
            const std::vector<uint8_t> fresh(part[0].size(), 0xEE);
            part.resize(kept);
            part.resize(slots, fresh);
        }
    }
    void back(int slots) override {
        settle();
        if (slots > std::max(most_slots, this->slots())) throw Error("the device has no room");
        for (auto& part : parts_) part.resize(slots, std::vector<uint8_t>(part[0].size(), 0xEE));
    }
    // Its callers hold locks, with which a simulated thread must not sleep.
    void settle() override { land(add({}, false)); }
    // As a pass does that keeps things there.
    void overwrite(int slots) {
        for (auto& part : parts_) std::fill_n(part.begin(), slots, std::vector<uint8_t>(part[0].size(), 0xDD));
    }
    bool is_overwritten(int slots) {
        settle();
        return std::all_of(parts_.begin(), parts_.end(), [&](const auto& part) {
            return std::count(part.begin(), part.begin() + slots, std::vector<uint8_t>(part[0].size(), 0xDD)) == slots;
        });
    }
    int slots() const { return int(parts_[0].size()); }
    int most_slots = INT32_MAX, most_at_once = 0;  // that a resize may allocate, and that one has held

    uint8_t* allocate(uint64_t bytes) override { return ram_.emplace_back(bytes).data(); }
    void release(uint8_t* ram) override {
        ram_.erase(std::find_if(ram_.begin(), ram_.end(), [&](const auto& each) { return each.data() == ram; }));
    }
    size_t allocations() const { return ram_.size(); }
    Ticket upload(const std::vector<Move>& moves) override { return add(moves, true); }
    Ticket download(const std::vector<Move>& moves) override { return add(moves, false); }

    void wait(Ticket ticket) override {
        if (const uint64_t end = end_of(ticket); end && wire_->gb_per_s) wire_->environment->sleep_until(end);
        land(ticket);
    }

    void wait_for_own(Ticket ticket) override {
        if (wire_->gb_per_s && !has_landed(ticket)) ++wire_->own_waits;
        wait(ticket);
    }

    bool has_landed(Ticket ticket) override {
        const uint64_t end = end_of(ticket);
        return end == 0 || (wire_->gb_per_s && end <= wire_->environment->now_ns());
    }

private:
    void land(Ticket ticket) {
        for (const std::lock_guard lock(mutex_); wire_->done < ticket; ++wire_->done, wire_->calls.pop_front())
            wire_->calls.front().second();
    }

    void land_writes() {
        for (const auto& [into, bytes] : writes_) std::copy(bytes.begin(), bytes.end(), into);
        writes_.clear();
    }

    Ticket add(const std::vector<Move>& moves, bool up) {
        const std::lock_guard lock(mutex_);
        land_writes();
        uint64_t bytes = 0;
        for (const Move& move : moves) bytes += up ? parts_[move.part][move.slot].size() : 0;
        wire_->free_at = !wire_->gb_per_s ? 1
                                          : std::max(wire_->free_at, wire_->environment->now_ns()) +
                                                uint64_t(bytes / wire_->gb_per_s);
        wire_->calls.emplace_back(wire_->free_at, [this, moves, up] {
            for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
                std::vector<uint8_t>& slot = parts_[move->part][move->slot];
                up ? memcpy(slot.data(), move->ram, slot.size()) : memcpy(move->ram, slot.data(), slot.size());
            }
        });
        return wire_->done + wire_->calls.size();
    }

    // 0 once it is done.
    uint64_t end_of(Ticket ticket) {
        const std::lock_guard lock(mutex_);
        return ticket <= wire_->done ? 0 : wire_->calls[ticket - wire_->done - 1].first;
    }

    const std::shared_ptr<FakeWire> wire_;
    const int each_;
    std::vector<std::vector<std::vector<uint8_t>>> parts_;
    std::vector<std::vector<uint8_t>> ram_;
    std::mutex& mutex_ = wire_->mutex;
    std::vector<std::pair<uint8_t*, std::vector<uint8_t>>> writes_;
};

}  // namespace moe::test
