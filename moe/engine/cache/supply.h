// Brings experts' bytes into slots: from the RAM tier if it has them, or else from a drive, through the tier if that
// has a place to spare. It decides nothing; the cache does, and calls it under its own lock.
#pragma once

#include <map>

#include "engine/cache/directory.h"
#include "engine/cache/ram_tier.h"
#include "engine/cache/split.h"

namespace moe {

class Supply {
public:
    using Lock = std::unique_lock<std::mutex>;
    using Place = RamTier::Place;

    Supply(Environment& environment, const Index& index, const Layout& layout, Stores stores, const Settings& settings,
           std::vector<Mirror> mirrors, Stats& stats, Log log);
    // Of experts without parts, for the simulator.
    Supply(const Shape& shape, Stats& stats);

    int parts(int layer) const { return index_ ? int(index_->layers[layer].parts.size()) : 0; }
    uint64_t bytes(int layer) const { return index_ ? index_->layers[layer].expert_bytes() : 0; }
    uint64_t bytes(int layer, int part) const { return index_->layers[layer].parts[part].bytes; }
    bool has_place(Key key) const { return tier_ && tier_->find(key); }
    bool in_ram(Key key) const { return has_place(key) && tier_->whole(*tier_->find(key)); }
    int places(int bank) const { return tier_ ? tier_->places(bank) : 0; }
    // In its slots and places together.
    bool holds_all(int bank) const { return tier_ && tier_->can_hold_the_rest(bank); }
    // Whether an eviction from this bank may cost a download.
    bool writes_back(int bank) const;

    // The place of an expert in a slot is the first to be reused, unless it only passes through. A write-back is still
    // better than a read, so that exception ends where the drive is not needed otherwise.
    void set_passing(Key key, bool passing) { tier_->set_in_slot(key, !passing || holds_all(shape_.bank_of(key))); }

    // Gives a slot that no read is using to another expert. Either may be kNoKey. With `worth`, the one that leaves
    // may push a lesser one out of the RAM tier. Call commit() before fetch().
    void replace(Slot slot, Key evicted, Key key, const Worth* worth);
    // The same for an expert whose place is held. Nothing goes into the slot but what add_upload() names.
    void replace_with_empty(Slot slot, Key evicted, Key key, const Worth* worth);
    // Starts the copies that have become possible.
    void commit();
    // False if the part is there already. Reads start at the next kick().
    bool fetch(Slot slot, Key key, int part, Urgency urgency, const Worth* worth);
    // For an expert without a slot. True if that starts its reads.
    bool fetch_into_tier(Key key, Urgency urgency, const Worth& worth);
    void kick() { reader_->kick(); }
    void cancel(Slot slot);

    // Ready means that a drive has nothing left to do. A GPU may have: see flush().
    Read::State state(Slot slot, int part) const;
    uint64_t progress(Slot slot, int parts);
    // Returns once the part is not Busy. It lets go of the lock meanwhile.
    void await(Slot slot, int part, Lock& lock, const Impatience& impatient);
    // The same, and throws an Error unless the part is Ready. It takes the lock only if it must.
    const uint8_t* require(Slot slot, int part, std::mutex& mutex, const Impatience& impatient);

    // supply_sharing.cpp. Pins an expert's place, and gives it one if need be, as RamTier::take() does. May be null.
    Place* hold(Key key, const Worth& worth, bool in_use);
    bool fetch(Place& place, int part, Urgency urgency);
    void let_go(Place& place, bool cancels);
    uint64_t progress_in_ram(Key key);
    // Needs no lock. Returns the part's bytes once they are there, or throws an Error.
    const uint8_t* require(Place& place, int part, const Impatience& impatient);
    // Parts for one bank's slots, which go in one call.
    void add_upload(Slot slot, Place& place, int part);
    BusClock::Run start_uploads();
    // Without the lock.
    void await_upload(int bank, const BusClock::Run& run, std::mutex& mutex);
    const Rate& bus_rate(int bank) { return clock_of(bank).rate(); }
    double bus_backlog_ns(int bank);
    double drive_ns_for(uint64_t bytes) const { return bytes / drive_rate_ * kSecond; }
    uint64_t now_ns() const { return environment_ ? environment_->now_ns() : 0; }

    // Starts reading a few more experts into the RAM tier. False when it has nothing to do for now.
    bool fill_tier();

    // For a host slot that no read is using.
    void release(Slot slot) { stores_[slots_[slot].bank].host->release(slots_[slot].local); }
    void restore(Slot slot) { stores_[slots_[slot].bank].host->restore(slots_[slot].local); }
    uint64_t lend_tier(uint64_t bytes, const Policy& policy);
    uint64_t take_back_tier(uint64_t bytes, Lock& lock) { return tier_ ? tier_->take_back(bytes, &lock) : 0; }
    uint64_t lent_of_tier() const { return tier_ ? tier_->lent_bytes() : 0; }

    // These need no lock.
    bool arrived(Slot slot, int part) const { return read_of(slot, part).state == Read::State::Ready; }
    // Returns once what was Ready of these slots, which share a GPU bank, has landed.
    void flush(const std::vector<Slot>& slots);
    uint64_t backlog(Priority priority) const { return reader_->backlog(priority); }
    const char* engine() const { return reader_->engine(); }
    const Stores& stores() const { return stores_; }
    bool has_tier() const { return tier_ && tier_->places(); }

private:
    struct SlotState {
        int bank = 0, local = 0;
        Place* source = nullptr;  // pinned, while its bytes have yet to be uploaded
        std::atomic<Bus::Ticket> last_move{0};
    };
    // A bank's slots that wait for a copy, each way.
    struct Traffic {
        std::vector<std::pair<Slot, Place*>> down;
        std::vector<Slot> up;
    };

    struct Upload {
        Slot slot;
        Place* place;
        int part;
    };

    BusClock& clock_of(int bank) { return clocks_[index_ ? device_of_bank_[bank] : 0]; }
    Read& read_of(Slot slot, int part) { return reads_[slot * kMaxParts + part]; }
    const Read& read_of(Slot slot, int part) const { return reads_[slot * kMaxParts + part]; }
    // Whether the part is to come from the slot's source.
    bool sourced(Slot slot, int part) const;
    // The read that the part waits for.
    Read& incoming(Slot slot, int part);
    void attach(Slot slot, Place& place);
    void save(Slot slot, Key key, const Worth* worth);
    void download(Traffic& traffic, Bus& bus);
    void upload(Traffic& traffic);
    void write(const Read& read, uint64_t at, const uint8_t* data, size_t size);
    void finish(const Read& read);

    Environment* const environment_ = nullptr;
    const Index* const index_ = nullptr;
    const Shape shape_;
    Stats& stats_;
    const Stores stores_;
    const Read::Handler to_device_, rewriting_;
    std::vector<SlotState> slots_;
    std::vector<Read> reads_;

    std::unique_ptr<RamTier> tier_;
    std::vector<Traffic> traffic_;
    std::vector<Bus::Move> moves_;
    std::vector<Upload> uploads_;
    std::vector<int> device_of_bank_;
    std::map<int, BusClock> clocks_;  // by device
    const double drive_rate_ = 1;
    std::vector<Place*> filling_;
    Key next_to_fill_ = 0;
    bool filling_failed_ = false;

    Reader::Owner reader_;  // last, so that it closes before anything that it calls goes
};

}  // namespace moe
