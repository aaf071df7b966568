// Writes routes in the trace format (docs/tools.md), a batch at a time.
#pragma once

#include <array>
#include <cstdio>

#include "core/index.h"
#include "core/predictor.h"
#include "policy/policy.h"

namespace moe {

class TraceWriter {
public:
    static constexpr int kVersion = 1;
    static constexpr int kDepths = 2;

    TraceWriter(const std::string& path, const Index& index, Log log);
    ~TraceWriter();

    void begin_batch(int tokens, bool prompt);
    void routed(const Visit& visit);
    void predicted(int layer, int depth, int token, const std::vector<Guess>& guesses);
    // A failed batch is left out.
    void end_batch(bool succeeded);

private:
    using Columns = std::array<std::string, 1 + kDepths>;

    Columns& line(int token, int layer) { return lines_[token * index_.layers.size() + layer]; }
    void write(const std::string& text);

    const std::string path_;
    const Index& index_;
    const Log log_;
    FILE* file_;
    std::vector<Columns> lines_;
    uint64_t step_ = 0;
    int tokens_ = 0;
    bool prompt_ = false, broken_ = false;
};

// Opens a file that a variable names for writing, unless it is a model.
FILE* open_output(const char* variable, const std::string& path);

}  // namespace moe
