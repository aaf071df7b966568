// Slots and their reads. supply_tier.cpp has the way through the RAM tier.
#include "engine/cache/supply.h"

namespace moe {

Supply::Supply(const Shape& shape, Stats& stats) : shape_(shape), stats_(stats) {}

Supply::Supply(Environment& environment, const Index& index, const Layout& layout, Stores stores,
               const Settings& settings, std::vector<Mirror> mirrors, Stats& stats, Log log)
    : environment_(&environment),
      index_(&index),
      shape_(layout.shape(index)),
      stats_(stats),
      stores_(std::move(stores)),
      to_device_{[this](const Read& r, uint64_t at, const uint8_t* data, size_t size) { write(r, at, data, size); },
                 {}},
      rewriting_{{}, [this](const Read& read) { finish(read); }},
      slots_(layout.slots()),
      reads_(slots_.size() * kMaxParts),
      drive_rate_(settings.drive_rate) {
    Reader::Options options(settings, index.largest_part(), index.alignment());
    options.mirrors = std::move(mirrors);
    for (int bank = 0; bank < int(stores_.size()); ++bank) {
        const HostStore* host = stores_[bank].host.get();
        device_of_bank_.push_back(layout.banks[bank].placement.device);
        if (host) options.memory.push_back(host->pages());
        for (int local = 0; local < layout.banks[bank].slots; ++local) {
            const Slot slot = layout.banks[bank].first_slot + local;
            slots_[slot].bank = bank;
            slots_[slot].local = local;
            for (int part = 0; part < parts(layout.banks[bank].layers[0]); ++part) {
                Read& read = read_of(slot, part);
                read.blocks = host ? host->blocks(local, part) : nullptr;
                read.handler = !host ? &to_device_ : host->rewrite(part) ? &rewriting_ : nullptr;
                options.handlers_work |= read.handler != nullptr;
            }
        }
    }
    if (settings.ram_bytes.value_or(0)) {
        tier_ = std::make_unique<RamTier>(index, layout, stores_, *settings.ram_bytes);
        tier_->take_back(settings.idle.most_in_tier ? minus(tier_->lent_bytes(), settings.idle.withheld_from_tier(0))
                                                    : UINT64_MAX);
        traffic_.resize(stores_.size());
    }
    reader_ = Reader::open(environment, index.shards, std::move(options), stats, std::move(log));
    for (const BankStore& store : stores_) {
        if (store.device) store.device->expect_writes_from(reader_->bounce_buffers());
    }
}

void Supply::write(const Read& read, uint64_t at, const uint8_t* data, size_t size) {
    const auto position = &read - reads_.data();
    const SlotState& slot = slots_[position / kMaxParts];
    stores_[slot.bank].bus->wait(slot.last_move);
    stores_[slot.bank].device->write(slot.local, position % kMaxParts, at, data, size);
}

void Supply::finish(const Read& read) {
    const auto position = &read - reads_.data();
    stores_[slots_[position / kMaxParts].bank].host->rewrite(position % kMaxParts)(read.data());
}

void Supply::replace(Slot slot, Key evicted, Key key, const Worth* worth) {
    Place* const place = tier_ && key != kNoKey ? tier_->find(key) : nullptr;
    if (place) tier_->pin(*place);  // before the one that leaves can take it
    replace_with_empty(slot, evicted, key, worth);
    if (place) attach(slot, *place);
}

void Supply::replace_with_empty(Slot slot, Key evicted, Key key, const Worth* worth) {
    if (tier_ && evicted != kNoKey) save(slot, evicted, worth);
    if (key == kNoKey) return;
    const int layer = shape_.layer_of(key);
    for (int i = 0; i < parts(layer); ++i) read_of(slot, i).aim(*index_, layer, shape_.expert_of(key), i);
    if (tier_) tier_->set_in_slot(key, true);
}

bool Supply::sourced(Slot slot, int part) const {
    const Read::State own = read_of(slot, part).state;
    return slots_[slot].source && own != Read::State::Busy && own != Read::State::Ready;
}

Read& Supply::incoming(Slot slot, int part) {
    return sourced(slot, part) ? slots_[slot].source->parts[part] : read_of(slot, part);
}

bool Supply::fetch(Slot slot, Key key, int part, Urgency urgency, const Worth* worth) {
    if (arrived(slot, part)) return false;
    if (tier_ && !slots_[slot].source && read_of(slot, part).state != Read::State::Busy) {
        Place* const held = tier_->find(key);
        if (held) tier_->pin(*held);
        if (Place* const place = held ? held : tier_->take(key, worth, true)) attach(slot, *place);
    }
    reader_->want(incoming(slot, part), urgency);
    return true;
}

void Supply::cancel(Slot slot) {
    for (int part = 0; part < kMaxParts; ++part) {
        Read& read = incoming(slot, part);
        if (read.state == Read::State::Busy) reader_->cancel(read);
    }
}

Read::State Supply::state(Slot slot, int part) const {
    if (!sourced(slot, part)) return read_of(slot, part).state;
    const Read::State state = slots_[slot].source->parts[part].state;
    return state == Read::State::Ready ? Read::State::Busy : state;  // until commit()
}

uint64_t Supply::progress(Slot slot, int parts) {
    uint64_t bytes = 0;
    for (int part = 0; part < parts; ++part) bytes += reader_->progress(incoming(slot, part));
    return bytes;
}

void Supply::await(Slot slot, int part, Lock& lock, const Impatience& impatient) {
    Place* const place = sourced(slot, part) ? slots_[slot].source : nullptr;
    if (place) tier_->pin(*place);
    lock.unlock();
    std::exception_ptr failure;
    try {
        reader_->await(place ? place->parts[part] : read_of(slot, part), impatient);
    } catch (...) {
        failure = std::current_exception();
    }
    lock.lock();
    if (place) tier_->unpin(*place);
    if (failure) std::rethrow_exception(failure);
    commit();
}

const uint8_t* Supply::require(Slot slot, int part, std::mutex& mutex, const Impatience& impatient) {
    Read& read = read_of(slot, part);
    if (tier_ && !arrived(slot, part) && stores_[slots_[slot].bank].device) {
        Lock lock(mutex);
        await(slot, part, lock, impatient);
        if (read.state == Read::State::Empty) {  // the tier's read failed, and this one will say why if it does too
            reader_->want(read, {});
            reader_->kick();
        }
    }
    reader_->require(read, impatient);
    return read.data();
}

}  // namespace moe
