#pragma once
#include <cstdlib>
#define TUNE(n, d)                                                           \
    ([] {                                                                    \
        static const double v = getenv("T_" n) ? atof(getenv("T_" n)) : (d); \
        return v;                                                            \
    }())
#include <atomic>
#include <chrono>
inline std::atomic<uint64_t> g_land_wait, g_land_copy;
