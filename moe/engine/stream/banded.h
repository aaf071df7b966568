// A matrix whose rows differ only in a few bands of columns, as an attention mask's do however long the context is.
// Packed, it is its first row and then each band of all the rows.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace moe {

struct Banded {
    static constexpr size_t kBlock = 256;  // bytes. Bands, and so all that is packed, are aligned to it

    struct Band {
        size_t start, width;  // in a row
    };

    // Without `is_banded`, packing is a plain copy.
    Banded(const uint8_t* data, size_t row_bytes, size_t rows);

    size_t packed_bytes() const;
    void pack(const uint8_t* data, uint8_t* packed) const;
    void unpack(const uint8_t* packed, uint8_t* data) const;

    size_t row_bytes, rows;
    bool is_banded = false;
    std::vector<Band> bands;
};

}  // namespace moe
