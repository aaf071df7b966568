#include "bind/ggml/sparse_buffer.h"

#include <utility>

#include "ggml-backend-impl.h"

namespace moe {
namespace {

// A buffer's context is its back end's, so its owner is looked up.
struct Owners {
    std::mutex mutex;
    std::map<ggml_backend_buffer_t, SparseBuffer*> by_buffer;
};

// Never destroyed: a model may be freed after the statics are.
Owners& owners() {
    static Owners* const all = new Owners;
    return *all;
}

[[noreturn]] void lack_room(ggml_backend_dev_t device) {
    throw Error(format("%s has no room for the slots and the context: lower ONEBIT_MOE_SLOTS or --ctx-size",
                       ggml_backend_dev_name(device)));
}

}  // namespace

ggml_tensor bytes_at(ggml_backend_buffer_t buffer, void* start, uint64_t bytes) {
    ggml_tensor tensor = {};
    tensor.type = GGML_TYPE_I8;
    tensor.buffer = buffer;
    tensor.data = start;
    for (int i = 0; i < GGML_MAX_DIMS; ++i) {
        tensor.ne[i] = i ? 1 : int64_t(bytes);
        tensor.nb[i] = i ? bytes : 1;
    }
    return tensor;
}

uint64_t PieceStock::make_piece(uint64_t bytes) const {
    uint64_t piece;
    if (!calls.make_piece(device, bytes, &piece)) lack_room(device);
    return piece;
}

void PieceStock::add(uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    for (uint64_t done = 0; done < bytes; done += each) pieces_.push_back(make_piece(each));
}

void PieceStock::drop(uint64_t bytes) {
    const std::lock_guard lock(mutex_);
    for (uint64_t done = 0; done < bytes && !pieces_.empty(); done += each, pieces_.pop_back())
        calls.free_piece(pieces_.back());
}

SparseBuffer::SparseBuffer(std::shared_ptr<PieceStock> stock, uint64_t bytes, uint64_t fixed_bytes)
    : stock_(std::move(stock)),
      bytes_(bytes),
      fixed_pieces_(round_up(fixed_bytes, stock_->each) / stock_->each),
      pieces_(round_up(bytes, stock_->each) / stock_->each) {
    const ggml_sparse_calls& calls = stock_->calls;
    if (fixed_pieces_) fixed_ = stock_->make_piece(fixed_pieces_ * stock_->each);
    void* base = nullptr;
    range_ = calls.reserve(stock_->device, pieces_.size() * stock_->each, &base);
    base_ = static_cast<uint8_t*>(base);
    if (range_ && (!fixed_ || calls.map(range_, 0, &*fixed_, 1, fixed_pieces_ * stock_->each))) return;
    if (range_) calls.release(range_);
    if (fixed_) calls.free_piece(*fixed_);
    lack_room(stock_->device);
}

SparseBuffer::~SparseBuffer() {
    back({});
    if (fixed_) {
        stock_->calls.unmap(range_, 0, fixed_pieces_ * stock_->each);
        stock_->calls.free_piece(*fixed_);
    }
    stock_->calls.release(range_);
    const std::lock_guard lock(owners().mutex);
    const auto entry = owners().by_buffer.find(buffer_);  // another may have that address by now
    if (entry != owners().by_buffer.end() && entry->second == this) owners().by_buffer.erase(entry);
}

SparseBuffer& SparseBuffer::of(ggml_backend_buffer_t buffer) {
    const std::lock_guard lock(owners().mutex);
    return *owners().by_buffer.at(buffer);
}

// A back end knows its own buffers by their functions, and but for these two those go by a tensor's address.
ggml_backend_buffer_ptr SparseBuffer::make_buffer() {
    ggml_backend_buffer_ptr buffer(ggml_backend_buft_alloc_buffer(ggml_backend_dev_buffer_type(stock_->device), 1));
    if (!buffer) lack_room(stock_->device);
    buffer->size = bytes_;
    buffer->iface.get_base = [](ggml_backend_buffer_t self) -> void* { return of(self).base_; };
    buffer->iface.clear = [](ggml_backend_buffer_t self, uint8_t value) { of(self).clear(self, value); };
    const std::lock_guard lock(owners().mutex);
    owners().by_buffer[buffer_ = buffer.get()] = this;
    return buffer;
}

template <class Chosen, class Action>
void SparseBuffer::each_run(Chosen chosen, Action action) const {
    for (size_t first = 0, end; first < pieces_.size(); first = end + 1) {
        for (end = first; end < pieces_.size() && chosen(end);) ++end;
        if (end > first) action(first, end);
    }
}

void SparseBuffer::clear(ggml_backend_buffer_t buffer, uint8_t value) const {
    each_run([&](size_t i) { return i < fixed_pieces_ || pieces_[i]; },
             [&](size_t first, size_t end) {
                 ggml_tensor run = bytes_at(buffer, base_ + first * stock_->each, (end - first) * stock_->each);
                 ggml_backend_tensor_memset(&run, value, 0, ggml_nbytes(&run));
             });
}

std::vector<bool> SparseBuffer::pieces_of(const std::vector<Span>& spans) const {
    std::vector<bool> wanted(pieces_.size());
    for (const auto& [offset, bytes] : spans) {
        size_t piece = std::max<size_t>(fixed_pieces_, offset / stock_->each);
        while (piece < wanted.size() && piece * stock_->each < offset + bytes) wanted[piece++] = true;
    }
    return wanted;
}

uint64_t SparseBuffer::bytes_for(const std::vector<Span>& spans) const {
    const std::vector<bool> wanted = pieces_of(spans);
    return std::count(wanted.begin(), wanted.end(), true) * stock_->each;
}

void SparseBuffer::back(const std::vector<Span>& spans) {
    const std::vector<bool> wanted = pieces_of(spans);
    const uint64_t each = stock_->each;
    const std::lock_guard lock(stock_->mutex_);
    std::vector<uint64_t>& spare = stock_->pieces_;
    each_run([&](size_t i) { return wanted[i] && !pieces_[i]; },
             [&](size_t first, size_t end) {
                 const size_t count = end - first;
                 if (spare.size() < count ||
                     !stock_->calls.map(range_, first * each, &spare[spare.size() - count], count, each))
                     lack_room(stock_->device);
                 for (size_t i = end; i-- > first; spare.pop_back()) pieces_[i] = spare.back();
             });
    each_run([&](size_t i) { return !wanted[i] && pieces_[i]; },
             [&](size_t first, size_t end) {
                 stock_->calls.unmap(range_, first * each, (end - first) * each);
                 for (size_t i = first; i < end; ++i) spare.push_back(*std::exchange(pieces_[i], {}));
             });
}

}  // namespace moe
