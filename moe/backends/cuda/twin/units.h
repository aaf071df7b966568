// What the types' kernels have in common.
//
// A *unit* is the weights that one CUDA thread takes from one block, and a row is a run of units that are dealt out to
// the threads in turn. A type describes a *group* of 16 units:
//   Block, kUnits, kWeights    ggml's block, its units, and a unit's weights
//   kSpans                     the input's blocks that a unit reaches into
//   input_at(unit, word)       where in the group the four inputs begin that go with that word of a lane's weights
//   kOffset                    a span's sum starts at this times the sum of its inputs
//   add(sum, group, inputs)    a thread's step, for as many units as there are lanes
#pragma once

#include "backends/cuda/twin/lanes.h"

#define GGML_COMMON_DECL_CPP
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"

namespace moe::cuda::twin {
namespace {

constexpr int kGroup = 16;
constexpr uint32_t kEachByte = 0x01010101;

template <class TheBlock, int kTheUnits, int kTheWeights, int kTheSpans, int kTheOffset>
struct Type {
    using Block = TheBlock;
    static constexpr int kUnits = kTheUnits, kWeights = kTheWeights, kSpans = kTheSpans, kOffset = kTheOffset;
    static constexpr int kInputStride = 1;     // between a word's four inputs
    static constexpr bool kLaneIsUnit = true;  // in the words too, and not only in the sums
};

// One group's inputs.
template <class T>
struct alignas(64) Arranged {
    uint32_t words[T::kWeights / 4][kGroup];
    int32_t starts[T::kSpans][kGroup];
    float scales[T::kSpans][kGroup], sums[kGroup];
};

// The lanes of a group that one vector has: from unit kFirst.
template <class T, int kFirst>
struct Inputs {
    const Arranged<T>& all;

    Words word(int index) const { return load<Words>(all.words[index] + kFirst); }
    Ints start(int span = 0) const { return load<Ints>(all.starts[span] + kFirst); }
    Floats scale(int span = 0) const { return load<Floats>(all.scales[span] + kFirst); }
    Floats sum() const { return load<Floats>(all.sums + kFirst); }
};

struct Pair {
    Words even, odd;
};

// The same lanes of its weights. Callbacks get the block of a unit, and the unit's number in it.
// Only the first kQuads quads need be right.
template <class T, int kFirst, int kQuads>
struct Weights {
    using Block = typename T::Block;
    const Block* blocks;

    template <class Value>
    static Words constant(Value value) {
        return by_lane([&](int lane) { return value((kFirst + lane) % T::kUnits); });
    }
    template <class Quad>
    static Words each_quad(Quad quad) {
        return by_quad([&](int index) { return quad(index % kQuads); });
    }
    // `quad` is called for each quad's unit `skipped`.
    template <class Quad>
    Words quads(Quad quad, int skipped = 0) const {
        return each_quad([&](int index) {
            const int unit = kFirst + 4 * index + skipped;
            return quad(blocks[unit / T::kUnits], unit % T::kUnits);
        });
    }
    // The 16 bytes at that address, for each quad.
    template <class Address>
    Words at(Address address, int skipped = 0) const {
        return quads([&](const Block& block, int unit) { return load<__m128i>(address(block, unit)); }, skipped);
    }
    // The same with four.
    template <class Address>
    Words word_at(Address address, int skipped = 0) const {
        return quads([&](const Block& block, int unit) { return _mm_set1_epi32(load<int32_t>(address(block, unit))); },
                     skipped);
    }
    // The two words at each unit's address, where an odd unit's follow those of the one before.
    template <class Address>
    Pair pairs(Address address) const {
        const Words first = at(address), second = at(address, 2);
        return {two_of_each<0, 2>(first, second), two_of_each<1, 3>(first, second)};
    }
    // A field of each unit's block.
    Floats half(size_t offset) const { return halves<T::kUnits>(field(offset), sizeof(Block)); }
    Words short_at(size_t offset) const { return shorts<T::kUnits>(field(offset), sizeof(Block)); }

private:
    const uint8_t* field(size_t offset) const {
        return reinterpret_cast<const uint8_t*>(blocks + kFirst / T::kUnits) + offset;
    }
};

// For pick(): one byte, as a lane's number.
constexpr uint32_t byte_number(int index) {
    return 0x80808000 + index;
}
inline Words nibbles(Words word, int shift) {
    return word >> shift & 15 * kEachByte;
}
inline Words table_of(const int8_t (&values)[16]) {
    return by_quad([&](int) { return load<__m128i>(values); });
}

}  // namespace
}  // namespace moe::cuda::twin
