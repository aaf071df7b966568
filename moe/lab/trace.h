// A recording of routes, read from any of the formats in docs/dev/formats.md.
#pragma once

#include "engine/cache/policy/policy.h"
#include "engine/os/environment.h"

namespace moe {

struct Trace {
    struct Ids {
        uint32_t first = 0, count = 0;  // a run in `ids`
    };
    // One token in one layer.
    struct Line {
        int layer = 0;
        bool prompt = false;
        Ids route;
        Ids predicted[2];  // from one and from two layers before, best first
    };

    std::vector<Line> lines;
    std::vector<int32_t> ids;
    std::vector<int> blocks;  // each layer's number in the file; `Line::layer` counts without gaps
    int experts = 0;
    int top_k = 0;
    uint64_t expert_bytes = 0;  // 0 if the file does not say

    Visit visit(const Line& line) const {
        return {line.layer, &ids[line.route.first], int(line.route.count), 1, line.prompt};
    }
    // Where each token's lines start, and then where the last one's end.
    std::vector<size_t> token_starts() const;
    int count_tokens(bool prompt) const;
};

// Both throw an Error that gives the line, or the byte, at which the input is wrong.
Trace parse_trace(std::string_view content);
Trace read_trace(Environment& environment, const std::string& path);

}  // namespace moe
