// The memory behind the slots.
#pragma once

#include "core/directory.h"
#include "core/layout.h"
#include "core/pages.h"

namespace moe {

// One bank's memory. Slots are numbered from 0 within it.
class Store {
public:
    virtual ~Store() = default;

    // Aligned host memory that the drive can fill with the blocks around a part, or null to use write().
    virtual uint8_t* blocks(int /*slot*/, int /*part*/) { return nullptr; }
    // Called from reader threads. The data is only good during the call.
    virtual void write(int /*slot*/, int /*part*/, uint64_t /*at*/, const uint8_t* /*data*/, size_t /*size*/) {}
    // Called from a reader thread once the drive has filled a part's blocks, before anyone may use them.
    virtual void finish(int /*part*/, uint8_t* /*data*/) {}
    // Copies a part out, or in, for the RAM tier. The memory is in use until flush().
    virtual void download(int /*slot*/, int /*part*/, uint8_t* /*into*/) {}
    virtual void upload(int /*slot*/, int /*part*/, const uint8_t* /*from*/) {}
    // Returns once everything asked for so far has arrived.
    virtual void flush() {}
    // Memory for the RAM tier, which lives as long as the store; null where there is no such tier.
    virtual uint8_t* allocate_tier(uint64_t /*bytes*/) { return nullptr; }
    // Does a few milliseconds of setting up that would otherwise delay a read. False when none is left.
    virtual bool prepare_some() { return false; }
};

using Stores = std::vector<std::unique_ptr<Store>>;

// Slots in RAM. The drive writes straight into them, so a miss costs the CPU no copy.
class HostStore final : public Store {
public:
    HostStore(const Index& index, const Bank& bank);

    bool lock() const { return pages_.lock(); }
    uint8_t* blocks(int slot, int part) override { return pages_.data() + slot * slot_bytes_ + part_offsets_[part]; }
    bool prepare_some() override;

    // Has this part of every expert rewritten in place, once for each time that it is read.
    void on_arrival(int part, std::function<void(uint8_t*)> rewrite) { rewrites_[part] = std::move(rewrite); }
    void finish(int part, uint8_t* data) override {
        if (rewrites_[part]) rewrites_[part](data);
    }

private:
    const uint64_t slot_bytes_;
    uint64_t part_offsets_[kMaxParts + 1] = {};
    std::function<void(uint8_t*)> rewrites_[kMaxParts];
    Pages pages_;
    uint64_t populated_ = 0;
};

// Gives every host bank its store, and leaves the others' places empty. Throws if they need more than
// `available` bytes.
void add_host_stores(const Index& index, const Layout& layout, uint64_t available, bool lock, const Log& log,
                     Stores& stores);

}  // namespace moe
