// Writes routes in the trace format (docs/dev/formats.md), a batch at a time.
#pragma once

#include <array>

#include "engine/cache/policy/policy.h"
#include "engine/io/index.h"
#include "engine/predict/predictor.h"

namespace moe {

class TraceWriter {
public:
    static constexpr int kVersion = 1;
    static constexpr int kDepths = 2;

    TraceWriter(Environment& environment, const std::string& path, const Index& index, Log log);

    void begin_batch(int tokens, bool prompt);
    void routed(const Visit& visit);
    void predicted(int layer, int depth, int token, const std::vector<Guess>& guesses);
    // A batch that does not get here is left out.
    void end_batch();
    // Why the trace ends early, or nothing.
    const std::string& error() const { return error_; }

private:
    using Columns = std::array<std::string, 1 + kDepths>;

    Columns& line(int token, int layer) { return lines_[token * index_.layers.size() + layer]; }
    void write(const std::string& text);

    const Index& index_;
    const Log log_;
    const std::unique_ptr<Output> output_;
    std::string error_;
    std::vector<Columns> lines_;
    uint64_t step_ = 0;
    int tokens_ = 0;
    bool prompt_ = false;
};

// Opens a file that a variable names for writing, unless it is a model.
std::unique_ptr<Output> open_output(Environment& environment, const char* variable, const std::string& path);

}  // namespace moe
