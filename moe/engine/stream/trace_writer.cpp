#include "engine/stream/trace_writer.h"

namespace moe {
namespace {

bool is_model(Environment& environment, const std::string& path) try {
    return read_bytes(environment, environment.open(path), 0, 4) == "GGUF";
} catch (const Error&) {  // missing, shorter, or a pipe
    return false;
}

}  // namespace

std::unique_ptr<Output> open_output(Environment& environment, const char* variable, const std::string& path) {
    if (is_model(environment, path))
        throw Error(format("%s names a model, %s: name a file to write to", variable, path.c_str()));
    try {
        return environment.create(path, 0);
    } catch (const Error& error) {
        throw Error(format("%s: %s", variable, error.what()));
    }
}

TraceWriter::TraceWriter(Environment& environment, const std::string& path, const Index& index, Log log)
    : index_(index), log_(std::move(log)), output_(open_output(environment, "ONEBIT_MOE_TRACE", path)) {
    write(format("# pymoe-trace version=%d layers=%zu experts=%d top_k=%d expert_bytes=%" PRIu64 "\n", kVersion,
                 index.layers.size(), index.experts, index.top_k, index.total_bytes() / index.total_experts()));
}

void TraceWriter::begin_batch(int tokens, bool prompt) {
    tokens_ = tokens;
    prompt_ = prompt;
    lines_.assign(tokens * index_.layers.size(), {});
}

void TraceWriter::routed(const Visit& visit) {
    // A prompt's last layer sees only its final tokens.
    for (int back = 1; back <= std::min(visit.tokens, tokens_); ++back) {
        std::string& text = line(tokens_ - back, visit.layer)[0] = "";
        for (int rank = 0; rank < visit.top_k; ++rank) {
            const int32_t expert = visit.ids[(visit.tokens - back) * visit.top_k + rank];
            if (expert >= 0) text += (text.empty() ? "" : ",") + std::to_string(expert);
        }
    }
}

void TraceWriter::predicted(int layer, int depth, int token, const std::vector<Guess>& guesses) {
    if (depth > kDepths || token >= tokens_) return;
    std::string& text = line(token, layer)[depth] = "";
    for (const Guess& guess : guesses) text += (text.empty() ? "" : ",") + std::to_string(guess.expert);
}

void TraceWriter::end_batch() {
    std::string text;
    for (int token = 0; token < tokens_; ++token, ++step_) {
        for (size_t layer = 0; layer < index_.layers.size(); ++layer) {
            const Columns& columns = line(token, int(layer));
            if (columns[0].empty()) continue;
            text +=
                format("%" PRIu64 "\t%d\t%c\t", step_, index_.layers[layer].block, prompt_ ? 'P' : 'D') + columns[0];
            for (int depth = 1; depth <= kDepths && !prompt_; ++depth)
                text += "\t" + (columns[depth].empty() ? "-" : columns[depth]);
            text += '\n';
        }
    }
    write(text);
}

void TraceWriter::write(const std::string& text) try {
    if (error_.empty()) output_->append(text);
} catch (const Error& error) {
    error_ = error.what();
    log_(error_ + ": the trace ends here");
}

}  // namespace moe
