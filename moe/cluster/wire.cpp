#include "cluster/wire.h"

#include <cstring>

namespace moe::wire {

std::string as_runs(std::string_view data) {
    constexpr size_t kFewest = 1 << 14;
    std::string runs;
    if (data.size() < kFewest || data.size() % sizeof(uint64_t)) return runs;
    for (size_t at = 0; at < data.size();) {
        if (runs.size() > kFewest / 4 + at / 4) return "";
        Run run = {};
        memcpy(&run.word, &data[at], sizeof run.word);
        for (; at < data.size() && run.count < UINT32_MAX && !memcmp(&data[at], &run.word, sizeof run.word);
             ++run.count)
            at += sizeof run.word;
        runs += bytes_of(run);
    }
    return runs;
}

}  // namespace moe::wire
