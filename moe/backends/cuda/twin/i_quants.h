// The IQ types with blocks of 256 weights. A unit is 32 in a row, and its scale is applied in integers.
#pragma once

#include "backends/cuda/twin/units.h"

namespace moe::cuda::twin {
namespace {

// A quad's bytes are 16 weights of one unit: word k has the first half of the quad's unit k, and word 4 + k the second.
template <class Block, int kOffset = 0>
struct Tabled : Type<Block, 8, 32, 1, kOffset> {
    static constexpr bool kLaneIsUnit = false;
    static constexpr int input_at(int lane, int word) {
        return lane / 4 * 128 + word % 4 * 32 + word / 4 * 16 + lane % 4 * 4;
    }

    template <class W, class X>
    static Floats finish(Floats sum, const W& w, const X& x, Ints total) {
        return fma(w.half(0) * x.scale(), as_floats(total), sum);
    }

    // `magnitudes(k, half)` gives those weights without their signs, of which a lane of `signs` has its unit's 32.
    template <class X, class Magnitudes>
    static Ints signed_sums(const X& x, Words signs, Magnitudes magnitudes, int k, int half) {
        const Words own = pick(signs, by_lane([&](int lane) { return (4 * k + 2 * half + lane % 4 / 2) * kEachByte; }));
        const Words bit = by_lane([](int lane) { return 0x08040201u << lane % 2 * 4; });
        return dot<1>(Ints(), {magnitudes(k, half)}, {negated_where(own, bit, x.word(4 * half + k))});
    }
    template <class X, class Magnitudes>
    static Ints sum_of(const X& x, Words signs, Magnitudes magnitudes) {
        Ints quads[4];
        repeat<4>([&](int k) {
            quads[k] = signed_sums(x, signs, magnitudes, k, 0) + signed_sums(x, signs, magnitudes, k, 1);
        });
        return sum_quads(quads);
    }
    // With a nibble of `scales` for each half.
    template <class W, class X, class Magnitudes>
    static Ints scaled_halves(const W& w, const X& x, Words signs, Magnitudes magnitudes) {
        Ints halves[2];
        repeat<2>([&](int half) {
            Ints quads[4];
            repeat<4>([&](int k) { quads[k] = signed_sums(x, signs, magnitudes, k, half); });
            halves[half] = sum_quads(quads);
        });
        const Ints scales = Ints(byte_of(w, [](const Block& block, int unit) { return block.scales + unit; }));
        return (halves[0] * (scales & 15) + halves[1] * (scales >> 4) + (halves[0] + halves[1]) / 2) / 4;
    }

    // Of an array with one for each unit.
    template <class W, class Address>
    static Words byte_of(const W& w, Address address) {
        return pick(w.word_at(address), by_lane([](int lane) { return byte_number(lane % 4); }));
    }
    // Each byte has seven signs, and the eighth makes their number even.
    static Words with_parity(Words sevens) {
        constexpr int8_t o = -128, kOdd[16] = {0, o, o, 0, o, 0, 0, o, o, 0, 0, o, 0, o, o, 0};
        return sevens | pick(table_of(kOdd), nibbles(sevens ^ sevens >> 4, 0));
    }
    static Words unpack_signs(Words packed) {
        return with_parity((packed & 0x7f) | (packed << 1 & 0x7f00) | (packed << 2 & 0x7f0000) |
                           (packed << 3 & 0x7f000000));
    }

    // 16 weights from a grid, whose entries `index(i)` names.
    template <class Index>
    static __m128i entries(const uint64_t* grid, int half, Index index) {
        return _mm_set_epi64x(grid[index(2 * half + 1)], grid[index(2 * half)]);
    }
    template <class Index>
    static __m128i entries(const uint32_t* grid, int half, Index index) {
        return _mm_setr_epi32(grid[index(4 * half)], grid[index(4 * half + 1)], grid[index(4 * half + 2)],
                              grid[index(4 * half + 3)]);
    }
};

// Four numbers for each lane, whose low and high bytes lie apart, where scalar loads can find them.
struct Indices {
    Indices(Words low, Words high) {
        const Words both[] = {widen<0>(low, high), widen<1>(low, high)};
        memcpy(numbers, both, sizeof both);
        asm("" : "+m"(numbers));  // or each is extracted from its vector, which is slower
    }
    int of(int quad, int lane, int i) const { return numbers[lane / 2][quad][lane % 2][i]; }

    uint16_t numbers[2][kLanes / 4][2][4];
};

struct IQ2_XXS : Tabled<block_iq2_xxs> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const auto own = [](const Block& block, int unit) {
            return reinterpret_cast<const uint8_t*>(block.qs + 4 * unit);
        };
        const Words rest = w.pairs(own).odd;
        const Ints total = sum_of(x, unpack_signs(rest), [&](int k, int half) {
            return w.quads(
                [&](const Block& block, int unit) {
                    return entries(iq2xxs_grid, half, [&](int i) { return own(block, unit)[i]; });
                },
                k);
        });
        return finish(sum, w, x, total * Ints(rest >> 27 | 1) / 8);
    }
};

struct IQ2_XS : Tabled<block_iq2_xs> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const auto [first, last] = w.pairs([](const Block& block, int unit) { return block.qs + 4 * unit; });
        const Words signs =
            (first >> 9 & 0x7f) | (first >> 17 & 0x7f00) | (last << 7 & 0x7f0000) | (last >> 1 & 0x7f000000);
        return finish(sum, w, x, scaled_halves(w, x, with_parity(signs), [&](int k, int half) {
                          return w.quads(
                              [&](const Block& block, int unit) {
                                  return entries(iq2xs_grid, half, [&](int i) { return block.qs[4 * unit + i] & 511; });
                              },
                              k);
                      }));
    }
};

struct IQ2_S : Tabled<block_iq2_s> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Words high = byte_of(w, [](const Block& block, int unit) { return block.qh + unit; }),
                    two = high | high << 6;
        const Indices indices(w.at([](const Block& block, int unit) { return block.qs + 4 * unit; }),
                              (two | two << 12) & 3 * kEachByte);
        const Words signs = w.at([](const Block& block, int unit) { return block.qs + 32 + 4 * unit; });
        return finish(sum, w, x, scaled_halves(w, x, signs, [&](int k, int half) {
                          return W::each_quad([&](int quad) {
                              return entries(iq2s_grid, half, [&](int i) { return indices.of(quad, k, i); });
                          });
                      }));
    }
};

struct IQ3_XXS : Tabled<block_iq3_xxs> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Words rest = w.at([](const Block& block, int unit) { return block.qs + 64 + 4 * unit; });
        const Ints total = sum_of(x, unpack_signs(rest), [&](int k, int half) {
            return w.quads(
                [&](const Block& block, int unit) {
                    return entries(iq3xxs_grid, half, [&](int i) { return block.qs[8 * unit + i]; });
                },
                k);
        });
        return finish(sum, w, x, (Ints(rest >> 28) * total + total / 2) / 2);
    }
};

struct IQ3_S : Tabled<block_iq3_s> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair low = w.pairs([](const Block& block, int unit) { return block.qs + 8 * unit; });
        const Words high = pick(w.word_at([](const Block& block, int unit) { return block.qh + unit; }),
                                by_lane([](int lane) { return lane % 4 * kEachByte; }));
        const Indices indices[] = {{low.even, where(high, Words() + 0x08040201, Words() + kEachByte)},
                                   {low.odd, where(high, Words() + 0x80402010, Words() + kEachByte)}};
        const Words signs = w.at([](const Block& block, int unit) { return block.signs + 4 * unit; });
        const Ints total = sum_of(x, signs, [&](int k, int half) {
            return W::each_quad(
                [&](int quad) { return entries(iq3s_grid, 0, [&](int i) { return indices[half].of(quad, k, i); }); });
        });
        const Words scales = w.word_at([](const Block& block, int) { return block.scales; });
        return finish(sum, w, x, total * Ints(1 + 2 * (scales >> W::constant([](int unit) { return 4 * unit; }) & 15)));
    }
};

struct IQ4_XS : Tabled<block_iq4_xs, -128> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Words table = table_of(kvalues_iq4nl);
        Ints quads[4];
        repeat<4>([&](int k) {
            const Words packed = w.at([](const Block& block, int unit) { return block.qs + 16 * unit; }, k);
            quads[k] = signed_dot<2>(Ints(), {pick(table, nibbles(packed, 0)), pick(table, nibbles(packed, 4))},
                                     {x.word(k), x.word(4 + k)});
        });
        const Words low = w.word_at([](const Block& block, int) { return block.scales_l; }),
                    high = w.short_at(offsetof(Block, scales_h));
        const Words scale = (low >> W::constant([](int unit) { return 4 * unit; }) & 15) |
                            (high >> W::constant([](int unit) { return 2 * unit; }) & 3) << 4;
        return finish(sum, w, x, (sum_quads(quads) + signed_start(x.start())) * (Ints(scale) - 32));
    }
};

}  // namespace
}  // namespace moe::cuda::twin
