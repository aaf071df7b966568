// Upstream's serialisation of a sequence, taken apart into its own bytes and the pieces of tensors between them.
#pragma once

#include <cstring>
#include <string>
#include <vector>

#include "engine/base/error.h"
#include "ggml-backend.h"
#include "llama-io.h"

namespace moe {

// Backends copy many pieces in one go.
struct Pieces {
    std::vector<ggml_tensor*> tensors;
    std::vector<size_t> offsets, sizes, places;

    void add(ggml_tensor* tensor, size_t offset, size_t size, size_t place) {
        tensors.push_back(tensor);
        offsets.push_back(offset);
        sizes.push_back(size);
        places.push_back(place);
    }
    void get(void* bytes) const {
        if (tensors.empty()) return;
        ggml_backend_tensor_get_n(tensors.data(), bytes, offsets.data(), sizes.data(), places.data(), tensors.size());
    }
    void set(const void* bytes) const {
        if (tensors.empty()) return;
        ggml_backend_tensor_set_n(tensors.data(), bytes, offsets.data(), sizes.data(), places.data(), tensors.size());
    }
};

// Copies nothing from a tensor until it is told to.
class PieceWriter final : public llama_io_write_i {
public:
    void write(const void* data, size_t size) override {
        own_.push_back({size_, std::string(static_cast<const char*>(data), size)});
        size_ += size;
    }
    void write_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        pieces.add(tensor, offset, size, size_);
        size_ += size;
    }
    size_t n_bytes() override { return size_; }

    void append_to(std::string& bytes) const {
        bytes.resize(bytes.size() + size_);
        char* const start = bytes.data() + bytes.size() - size_;
        for (const auto& [place, text] : own_) text.copy(start + place, text.size());
        pieces.get(start);
    }

    Pieces pieces;

private:
    std::vector<std::pair<size_t, std::string>> own_;
    size_t size_ = 0;
};

class PieceSource final : public llama_io_read_i {
public:
    explicit PieceSource(std::string_view bytes) : bytes_(bytes) {}

    void read(void* data, size_t size) override { memcpy(data, bytes_.data() + take(size), size); }
    void read_tensor(ggml_tensor* tensor, size_t offset, size_t size) override {
        pieces_.add(tensor, offset, size, take(size));
    }
    size_t n_bytes() override { return at_; }

    void finish() const {
        if (at_ != bytes_.size()) throw Error("it is longer than this model's state");
        pieces_.set(bytes_.data());
    }

private:
    size_t take(size_t size) {
        if (size > bytes_.size() - at_) throw Error("it is shorter than this model's state");
        return (at_ += size) - size;
    }

    const std::string_view bytes_;
    size_t at_ = 0;
    Pieces pieces_;
};

}  // namespace moe
