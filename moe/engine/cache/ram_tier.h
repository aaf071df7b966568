// RAM between the GPU banks and the drive: which expert has which place. Supply moves the bytes.
//
// An expert that is in a slot too is a *duplicate*. It spares a download when it loses the slot, and its place is the
// first to go when one is needed. So ample RAM never writes back, and scarce RAM holds mostly what the slots do not.
#pragma once

#include <deque>

#include "engine/cache/policy/key_list.h"
#include "engine/cache/store.h"
#include "engine/io/reader.h"

namespace moe {

// How much an expert deserves a place.
using Worth = std::function<float(Key)>;
constexpr float kAboveAnyHeat = 16;
// In scarce RAM. Most experts leave their slots soon after they came, so a few duplicates spare most of the downloads.
constexpr int kPlacesForADuplicate = 10;

// For each bank, out of this many bytes.
std::vector<int> count_places(const Layout& layout, uint64_t bytes);

class RamTier {
public:
    static constexpr uint64_t kPieceBytes = 256 * MiB;  // at most, unless an expert is larger

    struct Place;
    struct PartRead : Read {
        Place* place = nullptr;
        uint8_t* memory = nullptr;
    };
    struct Place {
        Key key = kNoKey;
        int pins = 0;
        bool lent = false;  // it goes once it is unpinned
        Bus* bus = nullptr;
        std::atomic<Bus::Ticket> last_move{0};
        // The last move of the expert before. A read waits for that alone, and not for the upload of its own first
        // part.
        Bus::Ticket vacated_by = 0;
        Bus::Ticket filled_by = 0;  // the last download, which whoever reads the memory waits for
        PartRead parts[kMaxParts];
    };

    // It starts with all its memory lent.
    RamTier(const Index& index, const Layout& layout, const Stores& stores, uint64_t bytes);

    int places() const { return int(places_.size()); }
    int places(int bank) const { return pools_[bank].count; }
    int occupied() const { return occupied_; }
    int free_places(int bank) const { return int(pools_[bank].free.size()); }
    int spare_places(int bank) const { return free_places(bank) + pools_[bank].duplicates.size(); }
    // All of the bank's experts that its slots cannot.
    bool can_hold_the_rest(int bank) const { return pools_[bank].count >= pools_[bank].outside; }

    // Null if the expert has none. Its bytes may still be on their way.
    Place* find(Key key) const { return place_of_[key]; }
    int count(const Place& place, Read::State state) const;
    bool whole(const Place& place) const { return count(place, Read::State::Ready) == parts_of(place); }
    int parts_of(const Place& place) const { return int(index_.layers[shape_.layer_of(place.key)].parts.size()); }

    bool in_slot(Key key) const { return in_slot_[key]; }
    void set_in_slot(Key key, bool in_slot);

    // Each gives a pinned, empty place to an expert that has none, or returns null.
    // This one takes a free place, or else a duplicate's.
    Place* take_spare(Key key);
    // With `worth`, this one may also drop a lesser expert. One that is `in_use` outranks any heat.
    Place* take(Key key, const Worth* worth, bool in_use);

    void pin(Place& place);
    // The last pin must outlast the reads. A place that they did not fill becomes free.
    void unpin(Place& place);

    // ram_tier_lending.cpp. Memory that is still pinned is freed by a later call of the first.
    uint64_t lend(uint64_t bytes, const Policy& policy);
    // Pinning takes long, so it lets go of the lock meanwhile, if it is given one. Only one thread may lend or take
    // back.
    uint64_t take_back(uint64_t bytes, std::unique_lock<std::mutex>* lock = nullptr);
    uint64_t lent_bytes() const;

private:
    struct Piece {
        int count;
        uint64_t bytes;
        uint8_t* memory = nullptr;
        bool lent = true;
    };
    struct Pool {
        explicit Pool(KeyLinks& links) : duplicates(links) {}

        Bus* bus = nullptr;
        bool duplex = false;
        const Layer* like = nullptr;
        std::vector<Piece> pieces;
        int first = 0, count = 0, hand = 0;
        int slots = 0, outside = 0;  // the bank's, and its other experts
        std::vector<Place*> free;
        KeyList duplicates;  // the unpinned ones
    };

    Pool& pool_of(Key key) { return pools_[shape_.bank_of(key)]; }
    int duplicates_to_keep(int bank) const;
    Place* take_from_lesser(Key key, float own, const Worth& worth);
    Place* give(Place& place, Key key);
    void clear(Place& place);
    void rescue(Key key, const Place& from, const Policy& policy);
    void free_lent_pieces();

    const Index& index_;
    const Shape shape_;
    const Read::Handler land_;
    std::deque<Place> places_;
    std::vector<Place*> place_of_;
    std::vector<uint8_t> in_slot_;
    KeyLinks links_;
    std::deque<Pool> pools_;
    int occupied_ = 0;
};

}  // namespace moe
