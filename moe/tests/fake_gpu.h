// A GPU's slots and bus. A copy happens as late as the contract allows, and one call's go in reverse.
#pragma once

#include <cstring>
#include <deque>
#include <mutex>

#include "engine/cache/store.h"

namespace moe::test {

class FakeGpu final : public DeviceStore, public Bus {
public:
    FakeGpu(const Layer& like, int slots) {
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

    void resize(int slots) override {
        settle();
        if (slots > most_slots) throw Error("the device has no room");
        most_at_once = std::max<int>(most_at_once, parts_[0].size() + slots);
        for (auto& part : parts_) part.assign(slots, std::vector<uint8_t>(part[0].size(), 0xEE));
    }
    int most_slots = INT32_MAX, most_at_once = 0;  // that a resize may allocate, and that one has held

    uint8_t* allocate(uint64_t bytes) override { return ram_.emplace_back(bytes).data(); }
    void release(uint8_t* ram) override {
        ram_.erase(std::find_if(ram_.begin(), ram_.end(), [&](const auto& each) { return each.data() == ram; }));
    }
    size_t allocations() const { return ram_.size(); }
    Ticket upload(const std::vector<Move>& moves) override { return add(moves, true); }
    Ticket download(const std::vector<Move>& moves) override { return add(moves, false); }

    void wait(Ticket ticket) override {
        for (const std::lock_guard lock(mutex_); done_ < ticket; ++done_, calls_.pop_front()) {
            const auto& [moves, up] = calls_.front();
            for (auto move = moves.rbegin(); move != moves.rend(); ++move) {
                std::vector<uint8_t>& slot = parts_[move->part][move->slot];
                up ? memcpy(slot.data(), move->ram, slot.size()) : memcpy(move->ram, slot.data(), slot.size());
            }
        }
    }

private:
    void settle() { wait(add({}, false)); }

    void land_writes() {
        for (const auto& [into, bytes] : writes_) std::copy(bytes.begin(), bytes.end(), into);
        writes_.clear();
    }

    Ticket add(const std::vector<Move>& moves, bool up) {
        const std::lock_guard lock(mutex_);
        land_writes();
        calls_.emplace_back(moves, up);
        return done_ + calls_.size();
    }

    std::vector<std::vector<std::vector<uint8_t>>> parts_;
    std::vector<std::vector<uint8_t>> ram_;
    std::mutex mutex_;
    std::deque<std::pair<std::vector<Move>, bool>> calls_;
    std::vector<std::pair<uint8_t*, std::vector<uint8_t>>> writes_;
    Ticket done_ = 0;
};

}  // namespace moe::test
