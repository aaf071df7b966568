// The K quants: blocks of 256 weights, with a whole-numbered scale for each 16 or 32. A unit has two words in each
// span.
#pragma once

#include "backends/cuda/twin/units.h"

namespace moe::cuda::twin {
namespace {

template <class X>
inline Ints dot_span(Ints start, Words even, Words odd, const X& x, int span) {
    return dot<2>(start, {even, odd}, {x.word(2 * span), x.word(2 * span + 1)});
}

// A thread's two sums, for a type whose sub-blocks have a minimum too.
struct WithMinimum {
    Floats scaled = {}, offset = {};

    template <class X>
    void add(Words even, Words odd, Words scale, Words minimum, const X& x, int span) {
        const Ints own = dot_times<2>({even, odd}, {x.word(2 * span), x.word(2 * span + 1)}, scale);
        scaled = fma(x.scale(span), as_floats(own), scaled);
        offset = fma(x.scale(span), as_floats(times(x.start(span), minimum)), offset);
    }
    template <class W>
    Floats total(const W& w, size_t scales_at) const {
        return fma(w.half(scales_at), scaled, -(w.half(scales_at + 2) * offset));
    }
};

// A unit's eight bytes have two bits for each of four spans.
template <class Block, int kOffset>
struct Crumbed : Type<Block, 8, 32, 4, kOffset> {
    static constexpr int input_at(int unit, int word) {
        return unit / 4 * 128 + word / 2 * 32 + unit % 4 * 8 + word % 2 * 4;
    }

    template <class W>
    static Pair crumbs(const W& w) {
        return w.pairs([](const Block& block, int unit) { return block.qs + 8 * unit; });
    }
    // Of the block's 16, which each quad has.
    template <class W>
    static Words scale_of(Words scales, int span, uint32_t (*number)(int) = byte_number) {
        return pick(scales, W::constant([&](int unit) { return number(unit / 4 * 8 + 2 * span + unit % 4 / 2); }));
    }
};

struct Q2_K : Crumbed<block_q2_K, 1> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair packed = crumbs(w);
        const Words both = w.at([](const Block& block, int) { return block.scales; });
        const Words scales = nibbles(both, 0), minimums = nibbles(both, 4);
        WithMinimum sums;
        repeat<4>([&](int span) {
            sums.add(packed.even >> 2 * span & 3 * kEachByte, packed.odd >> 2 * span & 3 * kEachByte,
                     scale_of<W>(scales, span, factor_number), scale_of<W>(minimums, span), x, span);
        });
        return sum + sums.total(w, sizeof(Block) - 4);
    }
};

struct Q3_K : Crumbed<block_q3_K, -4> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair low = crumbs(w),
                   high = w.pairs([](const Block& block, int unit) { return block.hmask + unit % 4 * 8; });
        // The 16 bytes end with the scales' 12: eight of nibbles, and four of their upper two bits.
        const Words packed = w.at([](const Block& block, int) { return block.qs + sizeof block.qs - 4; });
        const Words lower = two_of_each<1, 2>(packed, packed) >> by_lane([](int lane) { return lane % 4 / 2 * 4; });
        const Words upper = two_of_each<3, 3>(packed, packed) >> by_lane([](int lane) { return lane % 4 * 2; });
        const Words scales = nibbles(lower, 0) | (upper & 3 * kEachByte) << 4;
        Floats total = {};
        repeat<4>([&](int span) {
            const Words third = W::constant([&](int unit) { return kEachByte << (unit / 4 * 4 + span); });
            const auto values = [&](Words crumbs, Words bits) {
                return (crumbs >> 2 * span & 3 * kEachByte) | where(bits, third, Words() + 4 * kEachByte);
            };
            const Ints own = dot_span(x.start(span), values(low.even, high.even), values(low.odd, high.odd), x, span);
            total = fma(x.scale(span), as_floats(times(own, (scale_of<W>(scales, span) - 32) & 0xffff)), total);
        });
        return fma(w.half(offsetof(Block, d)), total, sum);
    }
};

// A quad has two sub-blocks, in the low and the high nibbles of 32 bytes. A unit has a word of each half of those.
template <class Block>
struct Q45_K : Type<Block, 16, 16, 2, 1> {
    static constexpr int input_at(int unit, int word) {
        return unit / 4 * 64 + word / 2 * 32 + word % 2 * 16 + unit % 4 * 4;
    }

    // Eight scales and then eight minimums, of six bits each.
    static Words unpack_scales(Words packed) {
        const auto by_word = [](uint32_t even, uint32_t odd) {
            return by_lane([&](int lane) { return (lane % 2 ? odd : even) * kEachByte; });
        };
        const Words low = reorder<0, 2, 1, 2>(packed) >> by_lane([](int lane) { return lane % 4 == 3 ? 4 : 0; });
        return (low & by_word(63, 15)) | (reorder<0, 0, 1, 1>(packed) >> 2 & by_word(0, 48));
    }

    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Words scales = unpack_scales(w.at([](const Block& block, int) { return block.scales; }));
        Words packed[2];
        repeat<2>([&](int half) {
            packed[half] = w.at([&](const Block& block, int unit) { return block.qs + 8 * unit + 16 * half; });
        });
        WithMinimum sums;
        repeat<2>([&](int span) {
            const auto values = [&](int half) {
                if constexpr (std::is_same_v<Block, block_q5_K>) {
                    const Words bits = w.at([&](const Block& block, int) { return block.qh + 16 * half; });
                    const Words fifth = W::constant([&](int unit) { return kEachByte << (unit / 4 * 2 + span); });
                    return nibbles(packed[half], 4 * span) | where(bits, fifth, Words() + 16 * kEachByte);
                } else {
                    return nibbles(packed[half], 4 * span);
                }
            };
            const auto factor = [&](int first, uint32_t (*number)(int)) {
                return pick(scales, W::constant([&](int unit) { return number(first + unit / 4 * 2 + span); }));
            };
            sums.add(values(0), values(1), factor(0, factor_number), factor(8, byte_number), x, span);
        });
        return sum + sums.total(w, 0);
    }
};
using Q4_K = Q45_K<block_q4_K>;
using Q5_K = Q45_K<block_q5_K>;

struct Q6_K : Type<block_q6_K, 16, 16, 2, -32> {
    static constexpr int input_at(int unit, int word) {
        return unit / 8 * 128 + word / 2 * 64 + unit % 8 * 8 + word % 2 * 4;
    }

    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair low = w.pairs([](const Block& block, int unit) { return block.ql + 8 * unit; });
        const Pair high = w.pairs([](const Block& block, int unit) { return block.qh + unit / 8 * 32 + unit % 4 * 8; });
        const Words scales = w.at([](const Block& block, int) { return block.scales; });
        const Words shift = W::constant([](int unit) { return unit % 8 / 4 * 2; });
        Floats total = {};
        repeat<2>([&](int span) {
            const auto values = [&](Words lower, Words upper) {
                return nibbles(lower, 4 * span) | ((span ? upper >> shift : upper << (4 - shift)) & 48 * kEachByte);
            };
            const Ints own = dot_span(x.start(span), values(low.even, high.even), values(low.odd, high.odd), x, span);
            const Words on_top =
                W::constant([&](int unit) { return (unit / 8 * 8 + unit % 8 / 2 + 4 * span) << 24 | 0x808080; });
            // The product is exact, and so the same as one of integers.
            total = fma(x.scale(span), as_floats(own) * as_floats(Ints(pick(scales, on_top)) >> 24), total);
        });
        return fma(w.half(offsetof(Block, d)), total, sum);
    }
};

}  // namespace
}  // namespace moe::cuda::twin
