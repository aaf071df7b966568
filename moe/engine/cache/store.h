// The memory behind the slots. Each store serves one bank, and numbers its slots from 0.
#pragma once

#include <mutex>

#include "engine/cache/layout.h"
#include "engine/os/pages.h"

namespace moe {

// Slots in RAM. The drive writes straight into them, so a miss costs the CPU no copy.
class HostStore {
public:
    HostStore(const Index& index, const Bank& bank);

    const std::shared_ptr<Pages>& pages() const { return pages_; }
    // Aligned memory that takes the blocks around a part.
    uint8_t* blocks(int slot, int part) const { return pages_->data() + slot * slot_bytes_ + part_offsets_[part]; }
    // Faults in a few milliseconds' worth of pages, which would otherwise delay a read. False when none is left.
    bool prepare_some();
    // Gives a slot's memory back to the machine, until it is restored. That may throw an Error.
    void release(int slot);
    void restore(int slot) const { pages_->restore(slot * slot_bytes_, slot_bytes_); }
    void take_back_all();
    // From now on only that many of the first slots have memory. More may throw an Error.
    void back(int slots);

    // Has this part of every expert rewritten in place, once for each time that it is read.
    void on_arrival(int part, std::function<void(uint8_t*)> rewrite) { rewrites_[part] = std::move(rewrite); }
    const std::function<void(uint8_t*)>& rewrite(int part) const { return rewrites_[part]; }

private:
    const uint64_t slot_bytes_;
    uint64_t part_offsets_[kMaxParts + 1] = {};
    std::function<void(uint8_t*)> rewrites_[kMaxParts];
    const std::shared_ptr<Pages> pages_;
    std::mutex mutex_;
    uint64_t populated_ = 0, backed_;
    bool has_holes_ = false, had_holes_ = false;
};

// Slots that a drive cannot write to.
class DeviceStore {
public:
    virtual ~DeviceStore() = default;
    // From any thread, and from memory that is only good during the call. Writes land in order, and before any later
    // move of the bus.
    virtual void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) = 0;
    // Before the first write. A store that can send from this memory itself spares each write a copy.
    virtual void expect_writes_from(const std::vector<std::shared_ptr<Pages>>&) {}
    // Returns once the writes so far have landed.
    virtual void flush() = 0;

    virtual int binding_slots() const { return kMaxExperts; }
    // Only between batches. It waits for all earlier writes and moves, and a binding whose size changes loses its
    // contents. The new memory is allocated before the old is freed, so if it throws, the size is as before.
    virtual void resize(int slots) = 0;
    // For a bank with idle slots, which starts without them. From now on only that many of the first slots have memory,
    // and they keep their contents. Only more can throw.
    virtual void back(int slots) = 0;
    // Waits for all earlier writes and moves.
    virtual void settle() = 0;
};

// Copies between a device store and RAM, in the background. One call's moves are done before the next call's begin.
// Every call may throw.
class Bus {
public:
    using Ticket = uint64_t;  // later calls have greater ones, and 0 is done from the start
    struct Move {
        int slot, part;
        uint8_t* ram;
    };

    virtual ~Bus() = default;
    // The only RAM that moves may name. It lives until it is released, or as long as the bus.
    virtual uint8_t* allocate(uint64_t bytes) = 0;
    virtual void release(uint8_t* ram) = 0;
    virtual Ticket upload(const std::vector<Move>& moves) = 0;
    virtual Ticket download(const std::vector<Move>& moves) = 0;
    // From any thread.
    virtual void wait(Ticket ticket) = 0;
    // For that call's own moves. Earlier ones that go the other way may still be under way.
    virtual void wait_for_own(Ticket ticket) { wait(ticket); }
    // Whether that would return at once. True where there is no telling.
    virtual bool has_landed(Ticket) { return true; }
};

// A bank has either the first, or the other two.
struct BankStore {
    std::shared_ptr<HostStore> host;
    std::shared_ptr<DeviceStore> device;
    std::shared_ptr<Bus> bus;
    bool unified = false;  // the device's memory comes out of RAM
    bool duplex = false;   // a download does not hold the uploads up
};
using Stores = std::vector<BankStore>;

// Gives every host bank its store, and leaves the others' places empty. Throws if they need more than
// `available` bytes.
Stores make_host_stores(const Index& index, const Layout& layout, uint64_t available, bool lock, const Log& log);

}  // namespace moe
