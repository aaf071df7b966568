// The types with one scale for 32 or 64 weights.
#pragma once

#include "backends/cuda/twin/units.h"

namespace moe::cuda::twin {
namespace {

// A unit has eight bytes of a block's 16. Their high nibbles are the weights 16 further on.
template <class Block, int kOffset>
struct Nibbled : Type<Block, 2, 16, 1, kOffset> {
    static constexpr int input_at(int unit, int word) {
        return unit / 2 * 32 + unit % 2 * 8 + word % 2 * 4 + word / 2 * 16;
    }

    template <class W>
    static void unpack(const W& w, Words (&values)[4]) {
        const Pair packed = w.pairs([](const Block& block, int) { return block.qs; });
        repeat<4>([&](int word) { values[word] = nibbles(word % 2 ? packed.odd : packed.even, word / 2 * 4); });
    }
    template <class W>
    static void look_up(const W& w, Words table, Words (&values)[4]) {
        unpack(w, values);
        repeat<4>([&](int word) { values[word] = pick(table, values[word]); });
    }
    template <class X>
    static Ints sum_of(const Words (&values)[4], const X& x) {
        return dot(kOffset ? x.start() : Ints(), values, {x.word(0), x.word(1), x.word(2), x.word(3)});
    }

    template <class W, class X>
    static Floats sum_of_five_bits(const W& w, const X& x) {
        const auto fifths = [](const Block& block, int) { return block.qh; };
        const Words bits = two_of_each<0, 0>(w.word_at(fifths), w.word_at(fifths, 2));
        Words values[4];
        unpack(w, values);
        repeat<4>([&](int word) {
            const Words own =
                pick(bits, by_lane([&](int lane) { return (lane % 4 * 4 + lane % 2 + word / 2 * 2) * kEachByte; }));
            values[word] |= where(own, Words() + (0x08040201u << word % 2 * 4), Words() + 16 * kEachByte);
        });
        return as_floats(sum_of(values, x));
    }
};

struct Q4_0 : Nibbled<block_q4_0, 0> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        Words values[4];
        unpack(w, values);
        return fma(w.half(0), fma(as_floats(sum_of(values, x)), x.scale(), -4 * x.sum()), sum);
    }
};

struct Q5_0 : Nibbled<block_q5_0, 0> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        return fma(w.half(0), fma(sum_of_five_bits(w, x), x.scale(), -8 * x.sum()), sum);
    }
};

struct Q5_1 : Nibbled<block_q5_1, 0> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Floats scale = rounded_to_half(w.half(0) * x.scale()), offset = rounded_to_half(w.half(2) * x.sum());
        return sum + fma(sum_of_five_bits(w, x), scale, 0.5f * offset);
    }
};

struct MXFP4 : Nibbled<block_mxfp4, -12> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        Words values[4];
        look_up(w, Words(Bytes(table_of(kvalues_mxfp4)) - kOffset), values);
        const Words exponent = w.short_at(0) & 255;
        const Floats scale = Floats(exponent << 23 | Words(exponent == 255));  // which stands for NaN
        return fma(scale * 0.5f * x.scale(), as_floats(sum_of(values, x)), sum);
    }
};

struct IQ4_NL : Nibbled<block_iq4_nl, -128> {
    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        Words values[4];
        look_up(w, table_of(kvalues_iq4nl), values);
        const Ints total = signed_dot(signed_start(x.start()), values, {x.word(0), x.word(1), x.word(2), x.word(3)});
        return fma(w.half(0) * x.scale(), as_floats(total), sum);
    }
};

struct Q8_0 : Type<block_q8_0, 4, 8, 1, -128> {
    static constexpr int input_at(int unit, int word) { return 8 * unit + 4 * word; }

    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair values = w.pairs([](const Block& block, int unit) { return block.qs + 8 * unit; });
        const Ints total = signed_dot<2>(signed_start(x.start()), {values.even, values.odd}, {x.word(0), x.word(1)});
        return fma(w.half(0) * x.scale(), as_floats(total), sum);
    }
};

// A byte holds four neighbours, so one shift of a word brings out every fourth weight.
struct Q2_0 : Type<block_q2_0, 2, 32, 1, -1> {
    static constexpr int kInputStride = 4;
    static constexpr int input_at(int unit, int word) { return 32 * unit + word / 4 * 16 + word % 4; }

    template <class W, class X>
    static Floats add(Floats sum, const W& w, const X& x) {
        const Pair packed = w.pairs([](const Block& block, int) { return block.qs; });
        Words values[8], inputs[8];
        repeat<8>([&](int word) {
            values[word] = (word < 4 ? packed.even : packed.odd) >> word % 4 * 2 & 3 * kEachByte;
            inputs[word] = x.word(word);
        });
        return fma(w.half(0) * x.scale(), as_floats(dot(x.start(), values, inputs)), sum);
    }
};

}  // namespace
}  // namespace moe::cuda::twin
