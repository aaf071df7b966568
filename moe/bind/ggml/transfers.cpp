#include "bind/ggml/transfers.h"

#include <algorithm>
#include <cstring>
#include <thread>
#include <utility>

namespace moe {
namespace {

constexpr int kPieces = 64;
constexpr uint64_t kPieceBytes = 256 * KiB;
constexpr uint64_t kFetchBytes = 2 * MiB;
constexpr size_t kPiecesAtOnce = 8;  // a submission takes longer than one piece's copy

}  // namespace

Transfers::~Transfers() {
    if (queue_) calls_.close(queue_);
}

uint8_t* Transfers::add(const ggml_tensor* tensor, bool force_staging) {
    if (!queue_) queue_ = calls_.open(tensor);
    if (!queue_) throw Error(format("cannot open %s for uploads", ggml_backend_dev_name(device_)));
    auto* const mapped = static_cast<uint8_t*>(force_staging ? nullptr : calls_.mapped_data(tensor));
    const std::lock_guard lock(mutex_);
    if (!mapped && !std::exchange(stages_, true)) {
        uint8_t* const memory = pin(kPieces * kPieceBytes);
        for (int i = 0; i < kPieces; ++i) pieces_.emplace_back(memory + i * kPieceBytes, 0);
    }
    return mapped;
}

uint8_t* Transfers::allocate_pinned(uint64_t bytes) {
    std::unique_lock lock(mutex_);
    if (!fetched_) fetched_ = pin(2 * kFetchBytes);  // first, since the rest may take all that can be pinned
    if (bytes > pinnable_) return nullptr;
    pinnable_ -= bytes;
    lock.unlock();  // pinning takes long, and copies go on meanwhile
    auto* const memory = static_cast<uint8_t*>(calls_.allocate(queue_, bytes));
    lock.lock();
    if (memory) return allocations_[memory] = {bytes, nullptr}, memory;
    log_(format("%s refuses to pin another %s of RAM, so experts there are staged, which is slower",
                ggml_backend_dev_name(device_), format_size(bytes).c_str()));
    pinnable_ = 0;
    return nullptr;
}

uint8_t* Transfers::allocate(uint64_t bytes) {
    if (uint8_t* const pinned = allocate_pinned(bytes)) return pinned;
    auto pageable = std::make_unique<Pages>(bytes);
    pageable->lock();
    uint8_t* const memory = pageable->data();
    const std::lock_guard lock(mutex_);
    allocations_[memory] = {bytes, std::move(pageable)};
    return memory;
}

void Transfers::release(uint8_t* memory) {
    const std::lock_guard lock(mutex_);
    const auto allocation = allocations_.extract(memory);
    if (allocation.mapped().pageable) return;
    pinnable_ += allocation.mapped().bytes;
    calls_.release(queue_, memory);
}

bool Transfers::is_pinned(const uint8_t* memory) {
    const std::lock_guard lock(mutex_);
    return !std::prev(allocations_.upper_bound(memory))->second.pageable;
}

// Mapped device memory is not cached, so the CPU reads it far too slowly.
void Transfers::fetch(const ggml_tensor* tensor, uint64_t offset, uint8_t* data, size_t size) {
    const auto piece = [&](size_t at) {
        return ggml_copy{tensor, offset + at, std::min(size - at, kFetchBytes), fetched_ + at % (2 * kFetchBytes)};
    };
    Bus::Ticket ticket = submit({piece(0)}, false);
    for (size_t at = 0; at < size; at += kFetchBytes) {
        wait(std::exchange(ticket, at + kFetchBytes < size ? submit({piece(at + kFetchBytes)}, false) : 0));
        memcpy(data + at, piece(at).host, piece(at).bytes);
    }
}

void Transfers::settle() {
    std::unique_lock lock(mutex_);
    send_staged();
    const Bus::Ticket ticket = last_;
    lock.unlock();
    wait(ticket);
}

uint8_t* Transfers::pin(uint64_t bytes) {
    if (void* memory = calls_.allocate(queue_, bytes)) return static_cast<uint8_t*>(memory);
    throw Error(format("%s cannot pin even the %s of RAM that copies go through", ggml_backend_dev_name(device_),
                       format_size(bytes).c_str()));
}

Bus::Ticket Transfers::submit(const std::vector<ggml_copy>& copies, bool to_device) {
    const std::lock_guard lock(mutex_);
    send_staged();
    return send(copies, to_device);
}

Bus::Ticket Transfers::send(const std::vector<ggml_copy>& copies, bool to_device) {
    if (const uint64_t ticket = calls_.submit(queue_, copies.data(), copies.size(), to_device)) return last_ = ticket;
    give_up();
}

void Transfers::wait(Bus::Ticket ticket) {
    if (broken_ || !calls_.wait(queue_, ticket)) give_up();
}

void Transfers::wait_for_own(Bus::Ticket ticket) {
    if (broken_ || !(calls_.wait_for_own ? calls_.wait_for_own : calls_.wait)(queue_, ticket)) give_up();
}

// The cache may have been halfway through an eviction, so from now on no slot can be trusted.
void Transfers::give_up() {
    broken_ = true;
    throw Error(format("%s has failed a copy of experts: load the model again", ggml_backend_dev_name(device_)));
}

void Transfers::adopt(const std::vector<std::shared_ptr<Pages>>& sources) {
    if (!calls_.pin) return;
    for (const auto& pages : sources) {
        const bool is_new = std::find(adopted_.begin(), adopted_.end(), pages) == adopted_.end();
        if (is_new && calls_.pin(queue_, pages->data(), pages->size())) adopted_.push_back(pages);
    }
}

void Transfers::stage(const ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size) {
    const auto holds = [&](const auto& pages) { return data >= pages->data() && data < pages->data() + pages->size(); };
    if (std::any_of(adopted_.begin(), adopted_.end(), holds))
        return send_and_wait({tensor, offset, size, const_cast<uint8_t*>(data)});
    for (size_t done = 0; done < size; done += kPieceBytes) {
        const ggml_copy copy{tensor, offset + done, std::min(size - done, kPieceBytes), take_piece()};
        memcpy(copy.host, data + done, copy.bytes);
        const auto overlaps = [&](const ggml_copy& other) {
            return other.tensor == tensor && other.offset < copy.offset + copy.bytes &&
                   copy.offset < other.offset + other.bytes;
        };
        const std::lock_guard lock(mutex_);
        staged_one_.notify_all();
        // One submission's copies run in any order.
        if (std::any_of(staged_.begin(), staged_.end(), overlaps)) send_staged();
        staged_.push_back(copy);
        if (staged_.size() >= kPiecesAtOnce) send_staged();
    }
}

// Whoever gets the lock sends for all who have joined. Sleeping on it would take longer than a copy does.
void Transfers::send_and_wait(const ggml_copy& copy) {
    std::unique_lock joining(joining_);
    joined_.push_back(copy);
    const uint64_t round = rounds_begun_ + 1;
    joining.unlock();
    while (rounds_sent_ < round && !broken_) {
        const std::unique_lock lock(mutex_, std::try_to_lock);
        if (!lock || rounds_sent_ >= round) {
            std::this_thread::yield();
            continue;
        }
        joining.lock();
        const std::vector<ggml_copy> copies = std::exchange(joined_, {});
        ++rounds_begun_;
        joining.unlock();
        send_staged();
        last_round_ = send(copies, true);
        ++rounds_sent_;
    }
    wait(last_round_);
}

uint8_t* Transfers::take_piece() {
    std::unique_lock lock(mutex_);
    staged_one_.wait(lock, [this] { return !pieces_.empty() || !staged_.empty(); });
    if (pieces_.empty()) send_staged();
    const auto [piece, ticket] = pieces_.front();
    pieces_.pop_front();
    lock.unlock();
    calls_.wait(queue_, ticket);  // a failure shows at flush()
    return piece;
}

void Transfers::send_staged() {
    if (staged_.empty()) return;
    last_staged_ = send(staged_, true);
    for (const ggml_copy& copy : staged_) pieces_.emplace_back(static_cast<uint8_t*>(copy.host), last_staged_);
    staged_.clear();
}

void Transfers::flush() {
    std::unique_lock lock(mutex_);
    send_staged();
    const Bus::Ticket ticket = last_staged_;
    lock.unlock();
    wait(ticket);
}

void Transfers::drain() {
    const std::lock_guard lock(mutex_);
    if (queue_) calls_.wait(queue_, last_);
}

}  // namespace moe
