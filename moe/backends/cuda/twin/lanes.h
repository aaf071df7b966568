// Vectors of 32-bit lanes: 16 with AVX-512, and 8 with AVX2. Only this file tells the two apart.
//
// It is compiled once for each, so nothing here or in what includes it may be shared between translation units.
#pragma once

// GCC 12 warns of the undefined vectors that its own intrinsics start from.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>
#include <cstring>
#include <utility>

namespace moe::cuda::twin {
namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
using Native = __m512i;
#define TWIN_CALL(name) _mm512_##name
#else
constexpr int kLanes = 8;
using Native = __m256i;
#define TWIN_CALL(name) _mm256_##name
#endif

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));
using Floats = float __attribute__((vector_size(4 * kLanes)));

template <class Value>
inline Value load(const void* from) {
    Value value;
    memcpy(&value, from, sizeof value);
    return value;
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class Each, int... kIndex>
inline void repeat([[maybe_unused]] Each each, std::integer_sequence<int, kIndex...>) {
    (each(Constant<kIndex>()), ...);
}
// A loop whose counter is a constant.
template <int kCount, class Each>
inline void repeat(Each each) {
    repeat(each, std::make_integer_sequence<int, kCount>());
}

template <class Value, int... kLane>
inline Words by_lane(Value value, std::integer_sequence<int, kLane...>) {
    return Words{uint32_t(value(kLane))...};
}
// For constants.
template <class Value>
inline Words by_lane(Value value) {
    return by_lane(value, std::make_integer_sequence<int, kLanes>());
}

// A quad is four lanes. This joins those that `quad(index)` gives.
template <class Quad>
inline Words by_quad(Quad quad) {
    const __m256i low = _mm256_set_m128i(quad(1), quad(0));
#ifdef __AVX512F__
    return Words(_mm512_inserti64x4(_mm512_castsi256_si512(low), _mm256_set_m128i(quad(3), quad(2)), 1));
#else
    return Words(low);
#endif
}

// Within each quad: the bytes of `table` that `index` names, or 0 for one with its top bit set.
inline Words pick(Words table, Words index) {
    return Words(TWIN_CALL(shuffle_epi8)(Native(table), Native(index)));
}
// Within each quad: two lanes of the first, and then two of the second.
template <int kFirst, int kSecond>
inline Words two_of_each(Words a, Words b) {
    return Words(TWIN_CALL(shuffle_ps)(Floats(a), Floats(b), (kFirst | kSecond << 2) * 0x11));
}
// Within each quad: those of its lanes.
template <int k0, int k1, int k2, int k3>
inline Words reorder(Words lanes) {
    return Words(TWIN_CALL(shuffle_ps)(Floats(lanes), Floats(lanes), _MM_SHUFFLE(k3, k2, k1, k0)));
}
// Within each quad: the first or the last eight bytes of `low` as 16-bit numbers, with those of `high` on top.
template <int kHalf>
inline Words widen(Words low, Words high) {
    return Words(kHalf ? TWIN_CALL(unpackhi_epi8)(Native(low), Native(high))
                       : TWIN_CALL(unpacklo_epi8)(Native(low), Native(high)));
}
// Within each quad: lane i is the sum of the four of `quads[i]`.
inline Ints sum_quads(const Ints (&quads)[4]) {
    const auto pairs = [](auto a, auto b) {
        return two_of_each<0, 2>(Words(a), Words(b)) + two_of_each<1, 3>(Words(a), Words(b));
    };
    return Ints(pairs(pairs(quads[0], quads[1]), pairs(quads[2], quads[3])));
}

// Each byte is `value`'s where `bits` has the bit that `mask` names there, and else 0.
inline Words where(Words bits, Words mask, Words value) {
#ifdef __AVX512F__
    return Words(_mm512_maskz_mov_epi8(_mm512_test_epi8_mask(Native(bits), Native(mask)), Native(value)));
#else
    return Words(Bytes(bits & mask) == Bytes(mask)) & value;
#endif
}
// The same test, to negate `value`'s bytes.
inline Words negated_where(Words bits, Words mask, Words value) {
#ifdef __AVX512F__
    const __mmask64 set = _mm512_test_epi8_mask(Native(bits), Native(mask));
    return Words(_mm512_mask_sub_epi8(Native(value), set, Native(), Native(value)));
#else
    return Words(_mm256_sign_epi8(Native(value), Native(Words(Bytes(bits & mask) == Bytes(mask)) | 0x01010101)));
#endif
}

#ifndef __AVX512F__
// Each lane's sum, in two parts of 16 bits.
template <int kCount>
inline Native half_dots(const Words (&weights)[kCount], const Words (&inputs)[kCount]) {
    Native halves = {};
    repeat<kCount>(
        [&](int i) { halves = _mm256_add_epi16(halves, _mm256_maddubs_epi16(Native(weights[i]), Native(inputs[i]))); });
    return halves;
}
#endif
// Adds up each lane's products of unsigned weights and signed inputs. Half of those must fit in 16 bits together.
template <int kCount>
inline Ints dot(Ints start, const Words (&weights)[kCount], const Words (&inputs)[kCount]) {
#ifdef __AVX512F__
    repeat<kCount>(
        [&](int i) { start = Ints(_mm512_dpbusd_epi32(Native(start), Native(weights[i]), Native(inputs[i]))); });
    return start;
#else
    return start + Ints(_mm256_madd_epi16(half_dots(weights, inputs), _mm256_set1_epi16(1)));
#endif
}
// The same for signed weights of any size. It starts at signed_start() of -128 times the sum of the inputs.
template <int kCount>
inline Ints signed_dot(Ints start, const Words (&weights)[kCount], const Words (&inputs)[kCount]) {
    repeat<kCount>([&](int i) {
#ifdef __AVX512F__
        start = dot<1>(start, {weights[i] ^ 0x80808080}, {inputs[i]});
#else
        const auto own = Native(weights[i]);
        start = dot<1>(start, {Words(_mm256_abs_epi8(own))}, {Words(_mm256_sign_epi8(Native(inputs[i]), own))});
#endif
    });
    return start;
}
inline Ints signed_start(Ints offset) {
    return kLanes == 16 ? offset : Ints();
}

// Both must fit in 16 bits, and the factor's upper 16 must be 0.
inline Ints times(Ints value, Words factor) {
    return Ints(TWIN_CALL(madd_epi16)(Native(value), Native(factor)));
}
// times() of dot(), for a factor that pick() has taken by factor_number().
template <int kCount>
inline Ints dot_times(const Words (&weights)[kCount], const Words (&inputs)[kCount], Words factor) {
#ifdef __AVX512F__
    return times(dot(Ints(), weights, inputs), factor);
#else
    return times(Ints(half_dots(weights, inputs)), factor);
#endif
}
constexpr uint32_t factor_number(int index) {
    return kLanes == 16 ? 0x80808000 + index : 0x80008000 + index * 0x10001;
}
inline Floats as_floats(Ints value) {
    return __builtin_convertvector(value, Floats);
}
// With one rounding. No other product is fused, since this is compiled with -ffp-contract=off.
inline Floats fma(Floats a, Floats b, Floats c) {
    return TWIN_CALL(fmadd_ps)(a, b, c);
}
inline Floats rounded_to_half(Floats value) {
    return TWIN_CALL(cvtph_ps)(TWIN_CALL(cvtps_ph)(value, _MM_FROUND_TO_NEAREST_INT));
}

// The 16-bit numbers that lie `stride` bytes apart, as many as give each `kShared` lanes one.
template <int kShared>
inline __m128i gather_shorts(const uint8_t* first, size_t stride) {
    __m128i shorts = _mm_cvtsi32_si128(load<uint16_t>(first));
    repeat<(kLanes - 1) / kShared>(
        [&](auto i) { shorts = _mm_insert_epi16(shorts, load<int16_t>(first + (i + 1) * stride), i + 1); });
    return shorts;
}
template <int kShared>
inline Floats halves(const uint8_t* first, size_t stride) {
    const Words owner = by_lane([](int lane) { return lane / kShared; });
#ifdef __AVX512F__
    if (kShared >= kLanes) return _mm512_cvtph_ps(_mm256_set1_epi16(load<int16_t>(first)));
    const __m256 floats = _mm256_cvtph_ps(gather_shorts<kShared>(first, stride));
    return _mm512_permutexvar_ps(Native(owner), _mm512_castps256_ps512(floats));
#else
    if (kShared >= kLanes) return _mm256_cvtph_ps(_mm_set1_epi16(load<int16_t>(first)));
    const __m128 floats = _mm_cvtph_ps(gather_shorts<kShared>(first, stride));
    return _mm256_permutevar8x32_ps(_mm256_castps128_ps256(floats), Native(owner));
#endif
}
template <int kShared>
inline Words shorts(const uint8_t* first, size_t stride) {
    const __m128i all = gather_shorts<kShared>(first, stride);
    return pick(by_quad([&](int) { return all; }),
                by_lane([](int lane) { return 0x80800100 + lane / kShared * 0x202; }));
}

// Of a warp's 32 lanes, as its shuffles add them.
inline float butterfly(const Floats (&warp)[32 / kLanes]) {
#ifdef __AVX512F__
    const Floats by16 = warp[0] + warp[1];
    const __m256 by8 = _mm512_castps512_ps256(by16) + _mm512_extractf32x8_ps(by16, 1);
#else
    const __m256 by8 = (warp[0] + warp[2]) + (warp[1] + warp[3]);
#endif
    const __m128 by4 = _mm256_castps256_ps128(by8) + _mm256_extractf128_ps(by8, 1), by2 = by4 + _mm_movehl_ps(by4, by4);
    return by2[0] + by2[1];
}

}  // namespace
}  // namespace moe::cuda::twin
