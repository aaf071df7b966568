#include "engine/stream/banded.h"

#include <algorithm>
#include <cstring>

namespace moe {
namespace {

constexpr size_t kMostBands = 8;

// The runs of blocks that have this mark.
std::vector<Banded::Band> runs_of(const std::vector<uint8_t>& marks, uint8_t mark) {
    std::vector<Banded::Band> runs;
    for (auto start = marks.begin(); (start = std::find(start, marks.end(), mark)) != marks.end();) {
        const auto end = std::find(start, marks.end(), !mark);
        runs.push_back({(start - marks.begin()) * Banded::kBlock, (end - start) * Banded::kBlock});
        start = end;
    }
    return runs;
}

}  // namespace

Banded::Banded(const uint8_t* data, size_t row_size, size_t row_count) : row_bytes(row_size), rows(row_count) {
    if (rows < 2 || row_bytes == 0 || row_bytes % kBlock) return;
    std::vector<uint8_t> varies(row_bytes / kBlock);
    std::vector<Band> alike = runs_of(varies, false);
    // From the last row, which in a causal mask differs wherever any does.
    for (const uint8_t* row = data + (rows - 1) * row_bytes; row != data; row -= row_bytes) {
        const auto differs = [&](Band part) { return memcmp(row + part.start, data + part.start, part.width) != 0; };
        if (std::none_of(alike.begin(), alike.end(), differs)) continue;
        for (size_t block = 0; block < varies.size(); ++block) varies[block] |= differs({block * kBlock, kBlock});
        if ((alike = runs_of(varies, false)).size() > kMostBands) return;
    }
    bands = runs_of(varies, true);
    is_banded = true;
    if (packed_bytes() < rows * row_bytes) return;
    bands.clear();
    is_banded = false;
}

size_t Banded::packed_bytes() const {
    size_t bytes = is_banded ? row_bytes : rows * row_bytes;
    for (const Band& band : bands) bytes += rows * band.width;
    return bytes;
}

void Banded::pack(const uint8_t* data, uint8_t* packed) const {
    packed = std::copy_n(data, is_banded ? row_bytes : rows * row_bytes, packed);
    for (const Band& band : bands) {
        for (size_t row = 0; row < rows; ++row)
            packed = std::copy_n(data + row * row_bytes + band.start, band.width, packed);
    }
}

void Banded::unpack(const uint8_t* packed, uint8_t* data) const {
    for (size_t row = 0; row < rows; ++row)
        std::copy_n(packed + (is_banded ? 0 : row * row_bytes), row_bytes, data + row * row_bytes);
    packed += row_bytes;
    for (const Band& band : bands) {
        for (size_t row = 0; row < rows; ++row, packed += band.width)
            std::copy_n(packed, band.width, data + row * row_bytes + band.start);
    }
}

}  // namespace moe
