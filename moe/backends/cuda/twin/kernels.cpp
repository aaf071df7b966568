// The loops over a matrix. This is compiled twice: for AVX2, and for AVX-512 with VNNI.
#include "backends/cuda/twin/kernels.h"

#include "backends/cuda/twin/i_quants.h"
#include "backends/cuda/twin/k_quants.h"
#include "backends/cuda/twin/small_blocks.h"
#include "include/cpu_twin.h"

namespace moe::cuda::twin {
namespace {

constexpr int kWarp = 32, kCacheLine = 64;
constexpr int kAhead = 4096;                  // bytes. The CPU's own prefetch stops at each page
constexpr unsigned kFlushDenormals = 0x9fc0;  // as the card's fast math does, and with rounding to the nearest
constexpr uint32_t kCardsNaN = 0x7fffffff;

template <class T>
constexpr int kGroupColumns = kGroup * T::kWeights;

// Into the second cache, which can have more lines on their way than the first.
inline void fetch(const uint8_t* line) {
    __builtin_prefetch(line, 0, 2);
}

template <class T>
size_t lines(int columns) {
    return (columns + kGroupColumns<T> - 1) / kGroupColumns<T> * sizeof(Arranged<T>) / sizeof(Line);
}

template <class T>
[[gnu::flatten]] void arrange_group(const int8_t* quants, const uint16_t* halves, Arranged<T>& out) {
    constexpr int kWords = T::kWeights / 4, kWordsOfSpan = kWords / T::kSpans;
    repeat<kWords>([&](int word) {
#pragma GCC unroll 16
        for (int lane = 0; lane < kGroup; ++lane) {
            const int8_t* const first = quants + T::input_at(lane, word);
            const int8_t four[] = {first[0], first[T::kInputStride], first[2 * T::kInputStride],
                                   first[3 * T::kInputStride]};
            out.words[word][lane] = load<uint32_t>(T::kInputStride == 1 ? first : four);
        }
    });
    repeat<T::kSpans>([&](int span) {
#pragma GCC unroll 16
        for (int unit = 0; unit < kGroup; ++unit) {
            const int block = T::kLaneIsUnit ? T::input_at(unit, span * kWordsOfSpan) / kInputBlock : unit;
            out.scales[span][unit] = _cvtsh_ss(halves[2 * block]);
            if (span == 0) out.sums[unit] = _cvtsh_ss(halves[2 * block + 1]);
        }
        for (int first = 0; first < kGroup; first += kLanes) {
            Ints quads[4] = {};
            for (int word = span * kWordsOfSpan; word < (span + 1) * kWordsOfSpan; ++word)
                quads[word % 4] =
                    dot<1>(quads[word % 4], {Words() + kEachByte}, {load<Words>(out.words[word] + first)});
            const Ints start =
                T::kOffset * (T::kLaneIsUnit ? quads[0] + quads[1] + quads[2] + quads[3] : sum_quads(quads));
            memcpy(out.starts[span] + first, &start, sizeof start);
        }
    });
}

template <class T>
void arrange(Input input, int columns, Line* arranged) {
    auto* out = reinterpret_cast<Arranged<T>*>(arranged);
    constexpr int kHalves = 2 * kGroupColumns<T> / kInputBlock;
    for (; columns >= kGroupColumns<T>;
         columns -= kGroupColumns<T>, input.quants += kGroupColumns<T>, input.halves += kHalves)
        arrange_group(input.quants, input.halves, *out++);
    if (columns == 0) return;
    int8_t quants[kGroupColumns<T>] = {};
    uint16_t halves[kHalves] = {};
    memcpy(quants, input.quants, columns);
    memcpy(halves, input.halves, 2 * columns / kInputBlock * sizeof *halves);
    arrange_group(quants, halves, *out);
}

// Advances 16 threads by a step, or as many as the row has units left.
template <class T, bool kIsWhole>
inline void add_group(Floats* threads, const uint8_t* group, const Arranged<T>& inputs, int units) {
    repeat<kGroup / kLanes>([&](auto vector) {
        constexpr int kFirst = vector * kLanes;
        if (!kIsWhole && units <= kFirst) return;
        constexpr int kMostUnits = kIsWhole ? kGroup : kGroup - T::kUnits;
        const Weights<T, kFirst, (kMostUnits + 3) / 4> weights{reinterpret_cast<const typename T::Block*>(group)};
        const Floats sum = T::add(threads[vector], weights, Inputs<T, kFirst>{inputs});
        const Ints unit = Ints(by_lane([](int lane) { return kFirst + lane; }));
        threads[vector] = kIsWhole ? sum : unit < units ? sum : threads[vector];
    });
}

inline float sum_of(const Floats* threads, int warps) {
    Floats first[kWarp / kLanes];
    repeat<kWarp / kLanes>([&](int i) { first[i] = threads[i]; });
    for (int warp = 1; warp < warps; ++warp)
        repeat<kWarp / kLanes>([&](int i) { first[i] += threads[warp * kWarp / kLanes + i]; });
    const float sum = butterfly(first);
    return sum == sum ? sum : load<float>(&kCardsNaN);
}

// One call left in here halves the speed. GCC's flatten does not see through always_inline, so nothing has that.
template <class T>
[[gnu::flatten]] void multiply(const uint8_t* weights, int columns, int rows, const Line* arranged, int warps,
                               float* sums) {
    constexpr size_t kGroupBytes = kGroup / T::kUnits * sizeof(typename T::Block);
    const auto* const inputs = reinterpret_cast<const Arranged<T>*>(arranged);
    const int units = columns / T::kWeights, whole = units / kGroup, left = units % kGroup;
    const size_t left_bytes = left / T::kUnits * sizeof(typename T::Block);
    const uint8_t* const end = weights + rows * (whole * kGroupBytes + left_bytes);
    // Of the warps that have nothing to do, one adds its zeros, which turns -0 into 0.
    const int busy = (units + kWarp - 1) / kWarp, added = busy < warps ? busy + 1 : warps,
              last = warps * kWarp / kGroup - 1;
    const unsigned mode = _mm_getcsr();
    _mm_setcsr(kFlushDenormals);
    for (int at = 0; at < kAhead; at += kCacheLine) fetch(weights + at);
    for (int row = 0; row < rows; ++row, weights += left_bytes) {
        Floats threads[kMostWarps * kWarp / kLanes];
        for (int warp = 0; warp < added; ++warp) {
            repeat<kWarp / kLanes>([&](int i) { threads[warp * kWarp / kLanes + i] = Floats(); });
            asm("" : "+m"(threads));  // a call of memset would take longer than a short row does
        }
        const auto own = [&](int group) { return threads + (group & last) * (kGroup / kLanes); };
        const auto prefetch = [&] {
            if (end - weights <= kAhead) return;  // what follows is another thread's
            for (size_t at = 0; at < kGroupBytes; at += kCacheLine) fetch(weights + kAhead + at);
        };
        for (int group = 0; group < whole; ++group, weights += kGroupBytes) {
            prefetch();
            add_group<T, true>(own(group), weights, inputs[group], kGroup);
        }
        if constexpr (T::kUnits < kGroup) {
            if (left) {
                prefetch();
                uint8_t padded[kGroupBytes];
                const bool overruns = size_t(end - weights) < kGroupBytes;
                if (overruns) memcpy(memset(padded, 0, sizeof padded), weights, left_bytes);
                add_group<T, false>(own(whole), overruns ? padded : weights, inputs[whole], left);
            }
        }
        sums[row] = sum_of(threads, added);
    }
    _mm_setcsr(mode);
}

template <class T>
constexpr Kernel kernel_of(ggml_type type) {
    return {type, lines<T>, arrange<T>, multiply<T>};
}

}  // namespace

#define KERNEL(type) kernel_of<type>(GGML_TYPE_##type),
#ifdef __AVX512F__
const Kernels kAvx512Kernels = {GGML_TWIN_TYPES(KERNEL)};
#else
const Kernels kAvx2Kernels = {GGML_TWIN_TYPES(KERNEL)};
#endif

}  // namespace moe::cuda::twin
