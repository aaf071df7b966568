// The tier's memory comes and goes a piece at a time, from the end of a bank's places.
#include <cstring>

#include "engine/cache/ram_tier.h"

namespace moe {

uint64_t RamTier::lent_bytes() const {
    uint64_t bytes = 0;
    for (const Pool& pool : pools_) {
        for (const Piece& piece : pool.pieces) bytes += piece.lent ? piece.bytes : 0;
    }
    return bytes;
}

uint64_t RamTier::take_back(uint64_t bytes, std::unique_lock<std::mutex>* lock) {
    uint64_t done = 0;
    for (bool grew = true; std::exchange(grew, false);) {
        for (Pool& pool : pools_) {
            const auto piece =
                std::find_if(pool.pieces.begin(), pool.pieces.end(), [](auto& each) { return each.lent; });
            if (piece == pool.pieces.end() || piece->memory || piece->bytes > bytes - done) continue;
            if (lock) lock->unlock();
            uint8_t* memory = pool.bus->allocate(piece->bytes);
            if (lock) lock->lock();
            piece->memory = memory;
            for (int i = 0; i < piece->count; ++i) {
                Place& place = *pool.free.emplace_back(&places_[pool.first + pool.count++]);
                place.lent = false;
                for (size_t part = 0; part < pool.like->parts.size(); memory += pool.like->parts[part++].bytes)
                    place.parts[part].memory = memory;
            }
            piece->lent = false;
            done += piece->bytes;
            grew = true;
        }
    }
    return done;
}

uint64_t RamTier::lend(uint64_t bytes, const Policy& policy) {
    uint64_t done = 0;
    while (done < bytes) {
        Pool& pool = *std::max_element(pools_.begin(), pools_.end(), [](const Pool& a, const Pool& b) {
            return a.count * a.like->expert_bytes() < b.count * b.like->expert_bytes();
        });
        if (pool.count == 0) break;
        Piece& piece = *std::find_if(pool.pieces.rbegin(), pool.pieces.rend(), [](auto& each) { return !each.lent; });
        piece.lent = true;
        pool.count -= piece.count;
        pool.hand = 0;
        const auto first = places_.begin() + pool.first + pool.count, end = first + piece.count;
        std::vector<std::pair<Key, Place*>> leaving;
        for (auto place = first; place != end; ++place) {
            place->lent = true;
            if (place->key == kNoKey || place->pins) continue;
            if (!in_slot(place->key)) leaving.emplace_back(place->key, &*place);
            clear(*place);
        }
        pool.free.erase(std::remove_if(pool.free.begin(), pool.free.end(), [](Place* each) { return each->lent; }),
                        pool.free.end());
        for (const auto& [key, place] : leaving) rescue(key, *place, policy);
        done += piece.bytes;
    }
    free_lent_pieces();
    return done;
}

// So that it is the coldest experts that go, wherever they lie.
void RamTier::rescue(Key key, const Place& from, const Policy& policy) {
    Place* place = policy.heat(key) > 0 ? take_spare(key) : nullptr;
    if (!place && policy.heat(key) > 0)
        place = take_from_lesser(key, policy.heat(key), [&](Key other) { return policy.heat(other); });
    if (!place) return;
    place->bus->wait(std::max<Bus::Ticket>(place->last_move, from.last_move));
    for (int part = 0; part < parts_of(*place); ++part) {
        memcpy(place->parts[part].memory, from.parts[part].memory, place->parts[part].bytes);
        place->parts[part].state = Read::State::Ready;
    }
    unpin(*place);
}

void RamTier::free_lent_pieces() {
    for (Pool& pool : pools_) {
        auto first = places_.begin() + pool.first;
        for (Piece& piece : pool.pieces) {
            const auto start = std::exchange(first, first + piece.count);
            if (!piece.lent || !piece.memory || std::any_of(start, first, [](const Place& each) { return each.pins; }))
                continue;
            std::for_each(start, first, [&](const Place& each) { pool.bus->wait(each.last_move); });
            pool.bus->release(std::exchange(piece.memory, nullptr));
        }
    }
}

}  // namespace moe
