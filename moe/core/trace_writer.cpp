#include "core/trace_writer.h"

#include <filesystem>
#include <fstream>

namespace moe {

FILE* open_output(const char* variable, const std::string& path) {
    std::error_code ignored;
    char magic[5] = {};
    if (std::filesystem::is_regular_file(path, ignored)) std::ifstream(path).read(magic, 4);
    if (std::string_view(magic) == "GGUF")
        throw Error(format("%s names a model, %s: name a file to write to", variable, path.c_str()));
    FILE* file = fopen(path.c_str(), "we");
    if (!file) throw Error(format("%s: cannot write %s: %s", variable, path.c_str(), describe_errno(errno).c_str()));
    return file;
}

TraceWriter::TraceWriter(const std::string& path, const Index& index, Log log)
    : path_(path), index_(index), log_(std::move(log)), file_(open_output("ONEBIT_MOE_TRACE", path)) {
    write(format("# pymoe-trace version=%d layers=%zu experts=%d top_k=%d expert_bytes=%lu\n", kVersion,
                 index.layers.size(), index.experts, index.top_k, index.total_bytes() / index.total_experts()));
}

TraceWriter::~TraceWriter() {
    fclose(file_);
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

void TraceWriter::end_batch(bool succeeded) {
    std::string text;
    for (int token = 0; succeeded && token < tokens_; ++token, ++step_) {
        for (size_t layer = 0; layer < index_.layers.size(); ++layer) {
            const Columns& columns = line(token, int(layer));
            if (columns[0].empty()) continue;
            text += format("%lu\t%d\t%c\t", step_, index_.layers[layer].block, prompt_ ? 'P' : 'D') + columns[0];
            for (int depth = 1; depth <= kDepths && !prompt_; ++depth)
                text += "\t" + (columns[depth].empty() ? "-" : columns[depth]);
            text += '\n';
        }
    }
    write(text);
}

void TraceWriter::write(const std::string& text) {
    if (broken_) return;
    broken_ = fwrite(text.data(), 1, text.size(), file_) != text.size() || fflush(file_) != 0;
    if (broken_) log_("cannot write " + path_ + " (" + describe_errno(errno) + "): the trace ends here");
}

}  // namespace moe
