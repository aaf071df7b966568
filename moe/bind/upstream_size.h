// Code that sets an upstream class's members aside, or borrows them, would still compile after upstream adds one. So it
// asserts the class's size. When that fails, do as the message says, then put in the size that the compiler reports.
#pragma once

#include <cstdint>

// The sizes are those of one ABI, which is CI's: libstdc++ on glibc, on x86-64.
#if defined(__GLIBCXX__) && _GLIBCXX_USE_CXX11_ABI && !defined(_GLIBCXX_DEBUG) && defined(__GLIBC__) && \
    defined(__x86_64__) && UINTPTR_MAX == UINT64_MAX
#define MOE_ASSERT_SIZE(type, bytes, advice) static_assert(sizeof(type) == (bytes), #type " has changed: " advice)
#else
#define MOE_ASSERT_SIZE(type, bytes, advice) static_assert(sizeof(type) > 0)
#endif
