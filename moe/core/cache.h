// Keeps experts in slots and fetches the ones that are missing.
//
// One thread at a time drives it. Only wait() may be called alongside, by any number of threads.
#pragma once

#include "core/ram_tier.h"
#include "core/reader.h"

namespace moe {

// The experts that are pinned for one matmul, those already in memory first.
struct Lease {
    int layer = 0;
    std::vector<int32_t> experts;
    std::vector<Slot> slots;
};

class Cache {
public:
    enum class Reason : uint8_t { None, Guess, Sweep, Refill };
    // Asked while a read is overdue, with the nanoseconds waited. True gives the wait up.
    using Impatience = std::function<bool(uint64_t)>;

    Cache(const Index& index, const Layout& layout, Stores stores, const Settings& settings, const DriveFactory& drive,
          Stats& stats, Log log);

    // Takes a layer's route, ends the previous lease and drops guesses that the route proves wrong.
    // Returns the passes needed: 1 unless the layer's bank is smaller than its distinct experts.
    int route(const Visit& visit);
    // Pins one pass's experts and starts reading them, `part` first. With a single pass that is all their
    // parts, and later calls change nothing. With several it is `part` alone, so that no byte is read twice;
    // then take passes in order, and finish with each before taking the next.
    // Throws an Error if it has to wait for slots and gives up.
    const Lease& acquire(int pass, int part, const Impatience& impatient);
    // Blocks until that part of a leased slot is read, and throws an Error if it cannot be.
    // Returns its bytes if the slot is in host memory. GPU slots also need flush().
    const uint8_t* wait(Slot slot, int part, const Impatience& impatient);
    bool arrived(Slot slot, int part) const { return read_of(slot, part).state == Read::State::Ready; }
    void flush() { stores_[layout_.bank_of_layer[lease_.layer]]->flush(); }
    // Ends the lease, and every guess with it.
    void release();

    // Starts fetching experts without pinning them for use. Stops where slots run short; a refill takes free ones only.
    void prefetch(int layer, const int32_t* experts, size_t count, Reason reason);

    // In a slot, or on its way there.
    bool holds(int layer, int expert) const;
    const std::vector<int32_t>& routed() const { return routed_; }
    int loading() const { return int(loading_.size()); }
    const Directory& directory() const { return directory_; }
    const Stores& stores() const { return stores_; }
    Reader& reader() { return reader_; }
    const char* engine() const { return reader_.engine(); }

    // Bytes of guesses that had been asked of the drive by the time their layer's route was known.
    struct Earnings {
        uint64_t useful = 0, wasted = 0;
    };
    Earnings earnings() const { return earnings_; }

private:
    Read& read_of(Slot slot, int part) { return reads_[slot * kMaxParts + part]; }
    const Read& read_of(Slot slot, int part) const { return reads_[slot * kMaxParts + part]; }
    int parts_of(Key key) const { return int(index_.layers[shape_.layer_of(key)].parts.size()); }
    int count_parts(Key key, Read::State state) const;
    bool whole(Key key) const;
    uint64_t progress(Key key);
    void count(Key key);
    void drop_guesses(bool all);
    void cancel(Key key);
    void retire_loads();
    void make_room(int bank, int slots, const Impatience& impatient);
    void await(const Read& read, const Impatience& impatient);
    void end_lease();
    Slot admit(Key key, bool may_drop_from_ram);
    void fetch(Key key, int part, Priority priority);
    void exchange_with_ram(int bank);
    Reader::Options reader_options(const Settings& settings);

    const Index& index_;
    const Layout& layout_;
    const Shape shape_;
    Stats& stats_;
    Stores stores_;
    Directory directory_;
    std::vector<Read> reads_;
    std::vector<int> bank_of_slot_;

    KeyLinks ram_links_;
    std::vector<uint8_t*> ram_places_;
    std::vector<RamTier> ram_;  // by bank; empty without the tier

    int layer_ = 0;
    int passes_ = 0;
    bool prompt_ = false;
    bool leased_ = false;
    std::vector<int32_t> routed_, scratch_;
    std::vector<uint8_t> is_routed_;
    Lease lease_;

    std::vector<Reason> reason_;  // by key: why it was fetched, until its layer's route is known
    std::vector<Key> guesses_;
    // Experts with reads outstanding hold a pin, so that no other is given memory that is being written.
    std::vector<Key> loading_;
    std::vector<uint8_t> is_loading_;
    Earnings earnings_;

    Reader reader_;  // last, so that it stops before the memory that it writes to goes
};

}  // namespace moe
