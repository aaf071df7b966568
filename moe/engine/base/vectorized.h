// Runs a loop that gains from wide vectors with AVX2, where the CPU has it. Windows has no loader support for GCC's
// target_clones, nor have the sanitizers.
#pragma once

namespace moe {

#if defined(__x86_64__)
template <auto loop, class... Arguments>
[[gnu::target("avx2"), gnu::flatten]] auto with_avx2(Arguments... arguments) {
    return loop(arguments...);
}
#endif

template <auto loop, class... Arguments>
auto vectorized(Arguments... arguments) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return with_avx2<loop>(arguments...);
#endif
    return loop(arguments...);
}

}  // namespace moe
