// Keeps experts in slots and has the missing ones fetched. The server, the replay and the simulator all run it.
//
// One thread at a time takes routes and leases. Any thread may call the rest.
#pragma once

#include "engine/cache/hot_set.h"
#include "engine/cache/supply.h"

namespace moe {

// The experts that are pinned for one matmul, those already in memory first.
struct Lease {
    int layer = 0;
    std::vector<int32_t> experts;
    std::vector<Slot> slots;

    // Where the CPU helps, the others are pinned in the RAM tier.
    struct InRam {
        int32_t expert;
        RamTier::Place* place;
        Slot slot;       // or none
        int first_sent;  // the CPU computes the parts before this one, and the rest go into the slot
    };
    std::vector<InRam> in_ram;
};

// Those of an expert that one kernel takes: one, or a gate and an up that it has fused.
struct Parts {
    Parts(int only) : first(only), end(only + 1) {}
    Parts(int from, int until) : first(from), end(until) {}
    int first, end;
};

class Cache {
public:
    // Why an expert is pinned ahead of its route.
    enum class Reason : uint8_t { None, Guess, Sweep, Refill, Kept };
    // Routes taken so far.
    using Moment = uint64_t;
    // When a prediction was made, and how many layers ahead.
    struct Foresight {
        Moment made = 0;
        int ahead = 0;
        bool long_shot = false;  // worth only the time in which the drive would idle
        bool is_last = true;     // no later prediction will look at the layer again
    };

    Cache(const Shape& shape, std::unique_ptr<Policy> policy, Supply& supply, Stats& stats,
          std::optional<double> cpu_share = {});

    // Takes a layer's route, ends the previous lease and drops guesses that the route proves wrong.
    // Returns the passes needed: 1 unless the layer's bank is smaller than its distinct experts. A single pass is
    // pinned at once, and its parts are read in the order of their use.
    int route(const Visit& visit, const Impatience& impatient);
    // With several passes, pins one and reads these parts alone, so that no byte is read twice. Take them in order, and
    // finish with each before taking the next. Both calls throw an Error if they have to wait for slots and give up.
    const Lease& acquire(int pass, Parts parts, const Impatience& impatient);
    // Blocks until that part of a leased slot is read, and throws an Error if it cannot be.
    // Returns its bytes if the slot is in host memory. GPU slots also need flush().
    const uint8_t* wait(Slot slot, int part, const Impatience& impatient) {
        return supply_.require(slot, part, mutex_, impatient);
    }
    bool arrived(Slot slot, int part) const { return supply_.arrived(slot, part); }
    void flush() { supply_.flush(lease_.slots); }
    // Does what can wait until the layer's matmuls are under way. True if write_back() has work.
    bool catch_up();
    // Ends the lease, and with `guesses` those that are not staged.
    void release(bool guesses);
    size_t routed() const { return routed_.size(); }

    // Where the CPU helps: cache_sharing.cpp. Starts the lease's uploads, which should follow the start of the CPU's
    // work.
    void send();
    void await_sent(Parts parts);
    const Lease& lease() const { return lease_; }
    Split& split() { return split_; }

    // Starts fetching experts, and keeps those that it has, until their layer's route is known. Stops where slots run
    // short, but for a stage, whose rest goes to the RAM tier; a refill takes free ones only. A guess that a drive must
    // read takes only a place in that tier, unless it is the last word for a card that has to upload it. False if it
    // comes too late, or during a route in passes.
    bool prefetch(int layer, const std::vector<int32_t>& experts, Reason reason, Foresight foresight);
    // From now on, these layers' experts stay in their slots once they have them, unless a route needs the room.
    void stage(int first, int end);
    // Lets go of a staged layer's experts but those that it will use, which are not zero in `used`.
    void narrow(int layer, const uint8_t* used);
    // Fetches one expert of the saved hot set.
    bool refill(const HotExpert& hot);
    bool fill_tier();
    // Frees a few slots whose experts the RAM tier has no copy of.
    void write_back();

    // Lending: cache_lending.cpp. The coldest experts go.
    int lendable(int bank);
    int lent(int bank);
    // With the slots that are not lent.
    Shape live_shape();
    // Returns how many it could. The others are in use for now.
    int lend_host_slots(int bank, int slots);
    void take_back_host_slots(int bank, int slots);
    // Only between batches, and only whole bindings keep their experts. If it throws, the bank may be left with just
    // those, or with one slot.
    void resize_device_bank(int bank, int slots);
    // Both return the bytes: about that many, and at most that many.
    uint64_t lend_tier(uint64_t bytes);
    uint64_t take_back_tier(uint64_t bytes);
    uint64_t lent_of_tier();
    // Only between batches. Takes a bank's slots [first, end) out of use, and returns once nothing is copied to or from
    // them. Their experts go to the RAM tier. It throws if a read into one does not end.
    void withdraw(int bank, int first, int end);
    void put_back(int bank, int first, int end);

    enum class Whereabouts : uint8_t { Drive, Ram, Slot };  // the last: or on its way there
    struct Prospect {
        Whereabouts whereabouts;
        float heat;
    };
    // Of each of a layer's experts.
    void survey(int layer, std::vector<Prospect>& prospects);
    // The slot of a GPU layer's first expert, if all of them are in place for good, in order.
    Slot whole_layer(int layer);
    bool has_room_for_all(int layer) const { return directory_.home_of(layer) != kNoSlot; }
    HotSet residents();
    struct Holdings {
        int places = 0, experts = 0;  // in the RAM tier; there or in a slot
    };
    Holdings holdings() const;
    int loading();
    Moment now() const { return now_; }
    const Shape& shape() const { return shape_; }
    const Supply& supply() const { return supply_; }

    // Bytes of guesses, other than long shots, that had been asked for by the time their layer's route was known.
    struct Earnings {
        uint64_t useful = 0, wasted = 0;
    };
    Earnings earnings();

private:
    using Lock = Supply::Lock;
    struct Held {
        Key key;
        Moment since;
        RamTier::Place* place = nullptr;  // or else it is the slot that is held
    };
    // cache_passing.cpp has the meaning.
    enum class Stay : uint8_t { Settled, Passing, Spent };
    struct KeyState {
        Reason reason = Reason::None;
        Stay stay = Stay::Settled;
        bool held = false, from_ram = false, long_shot = false;
        bool owed = false;  // a stage has read it into the RAM tier, and no route has counted that
        bool guessed_into_ram = false, swept_into_ram = false;
        bool loading = false;  // holds a pin, so that no other is given memory that is being written
    };

    int parts_of(Key key) const { return supply_.parts(shape_.layer_of(key)); }
    int count_parts(Key key, Read::State state) const;
    bool whole(Key key) const;
    uint64_t progress(Key key) const { return supply_.progress(directory_.slot_of(key), parts_of(key)); }
    void count(Key key);
    void lease(int pass, Parts parts, Lock& lock, const Impatience& impatient);
    void end_lease();
    void lease_in_ram();
    void split_lease();
    void end_lease_in_ram();
    int slots_on_loan() const;
    void promote();
    int headroom(int bank) const;
    int missing_headroom() const;
    void make_headroom();
    void make_room(int bank, int slots, Lock& lock, const Impatience& impatient);
    Slot admit(Key key, bool may_drop_from_ram);
    Slot admit_empty(Key key);
    Directory::Admission take_slot(Key key);
    void pass_through(Key key);
    void settle(Key key);
    // Of all layers but that one and those of the stage.
    void judge_passed(int running = -1);
    void judge_passed_of(int layer);
    bool free_a_spent_slot(int bank);
    void sweep_into_ram(Key key, Urgency urgency);
    void vacate_slot_of(Key key);
    bool guess_into_ram(Key key, Urgency urgency, bool long_shot);
    void note_eviction(Key key);
    void vacate(int bank, int slots);
    void empty_slots(int bank, Slot from, Slot until, const Worth* worth);
    void fetch(Key key, int part, Urgency urgency);
    void note_loading(Key key);
    void retire_loads();
    void hold(Key key, Reason reason);
    void keep(Key key);
    bool is_staged(Key key) const { return key >= staged_first_ && key < staged_end_; }
    // Those of the routed layer; those of every layer that is not staged; all.
    enum class Which { Judged, Unstaged, All };
    void drop_guesses(Which which);
    void drop_guesses_if(const std::function<bool(const Held&)>& goes);
    float worth(Key key) const;

    const Shape shape_;
    Supply& supply_;
    Stats& stats_;

    mutable std::mutex mutex_;
    Directory directory_;
    std::vector<KeyState> keys_;
    std::atomic<Moment> now_{0};
    std::vector<Moment> routed_at_;   // by layer
    std::vector<uint8_t> is_whole_;   // by layer
    std::vector<uint8_t> cpu_helps_;  // by layer, at its last route

    int layer_ = 0, passes_ = 0, pass_slots_ = 0;
    bool prompt_ = false;
    bool exclusive_ = false;  // the route needs slots that it has not pinned yet
    std::vector<int32_t> routed_, scratch_;
    enum Routed : uint8_t { kNot, kRouted, kJudged };  // the last: as to whether the CPU takes it
    std::vector<Routed> is_routed_;
    Lease lease_;

    Split split_;
    bool unsent_ = false;
    BusClock::Run sent_[2];        // the lease's first parts, and its last
    std::vector<Key> candidates_;  // for a slot: what the CPU has computed lately
    std::vector<Held> promoted_;

    std::vector<Key> passing_;
    std::vector<std::deque<Key>> spent_;  // by bank, oldest first. Some may no longer be
    std::vector<float> heats_;

    std::vector<Held> guesses_;
    std::vector<Key> loading_, admitted_;
    Key staged_first_ = 0, staged_end_ = 0;
    Earnings earnings_;
    const Worth worth_ = [this](Key key) { return worth(key); };
};

}  // namespace moe
