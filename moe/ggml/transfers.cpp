#include "ggml/transfers.h"

#include <cstring>

namespace moe {
namespace {

constexpr int kPieces = 64;
constexpr uint64_t kPieceBytes = 256 * KiB;
constexpr size_t kPiecesAtOnce = 8;  // a submission takes longer than one piece's copy

}  // namespace

Transfers::~Transfers() {
    if (queue_) calls_.close(queue_);
}

uint8_t* Transfers::add(const ggml_tensor* tensor, bool force_staging) {
    if (!queue_) queue_ = calls_.open(tensor);
    if (!queue_) throw Error(format("cannot open %s for uploads", ggml_backend_dev_name(device_)));
    auto* const mapped = static_cast<uint8_t*>(force_staging ? nullptr : calls_.mapped_data(tensor));
    if (!mapped && pieces_.empty()) {
        uint8_t* const memory = allocate(kPieces * kPieceBytes);
        for (int i = 0; i < kPieces; ++i) pieces_.emplace_back(memory + i * kPieceBytes, 0);
    }
    return mapped;
}

uint8_t* Transfers::allocate(uint64_t bytes) {
    if (void* memory = calls_.allocate(queue_, bytes)) return static_cast<uint8_t*>(memory);
    throw Error(format("%s cannot pin another %s of RAM: lower ONEBIT_MOE_RAM", ggml_backend_dev_name(device_),
                       format_size(bytes).c_str()));
}

Bus::Ticket Transfers::submit(const std::vector<ggml_copy>& copies, bool to_device) {
    const std::lock_guard lock(mutex_);
    send_staged();
    return send(copies, to_device);
}

Bus::Ticket Transfers::send(const std::vector<ggml_copy>& copies, bool to_device) {
    if (const uint64_t ticket = calls_.submit(queue_, copies.data(), copies.size(), to_device)) return last_ = ticket;
    throw Error(format("%s refused a copy", ggml_backend_dev_name(device_)));
}

void Transfers::wait(Bus::Ticket ticket) {
    if (!calls_.wait(queue_, ticket)) throw Error(format("%s failed a copy", ggml_backend_dev_name(device_)));
}

void Transfers::stage(const ggml_tensor* tensor, uint64_t offset, const uint8_t* data, size_t size) {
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
