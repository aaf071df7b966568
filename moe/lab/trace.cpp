#include "lab/trace.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <map>
#include <numeric>
#include <set>
#include <utility>

#include "engine/io/index.h"
#include "engine/stream/trace_writer.h"

namespace moe {
namespace {

constexpr int kMaxIdsPerLine = 1024;
constexpr uint64_t kMaxFileBytes = 4 * GiB;

uint64_t number(std::string_view text, const char* what, uint64_t limit) {
    text = trim(text);
    uint64_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error == std::errc() && end == text.data() + text.size() && value < limit) return value;
    std::string shown(text.substr(0, 24));
    for (char& c : shown) c = c < ' ' || c > '~' ? '?' : c;
    throw Error(
        format("%s '%s' is not a whole number from 0 to the limit of %" PRIu64, what, shown.c_str(), limit - 1));
}

class TextParser {
public:
    explicit TextParser(Trace& trace) : trace_(trace) {}

    void parse(std::string_view content) {
        if (content.substr(0, 3) == "\xEF\xBB\xBF") content.remove_prefix(3);
        if (content.substr(0, 2) == "\xFF\xFE" || content.substr(0, 2) == "\xFE\xFF")
            throw Error("line 1: this is UTF-16; save it as UTF-8");
        const char ending = content.find('\n') == content.npos ? '\r' : '\n';
        for (size_t count = 1; !content.empty(); ++count) {
            const size_t length = std::min(content.size(), content.find(ending));
            const std::string_view text = trim(content.substr(0, length));
            content.remove_prefix(std::min(content.size(), length + 1));
            try {
                if (!text.empty()) text[0] == '#' ? comment(text) : line(text);
            } catch (const Error& error) {
                throw Error(format("line %zu: %s", count, error.what()));
            }
        }
        restore_order();
    }

private:
    // A spreadsheet may have sorted the lines. Steps repeat only in joined traces and in the older form's prompt.
    void restore_order() {
        std::vector<Trace::Line>& lines = trace_.lines;
        const auto when = [&](size_t i) { return std::pair(steps_[i], lines[i].layer); };
        std::vector<size_t> order(lines.size());
        std::iota(order.begin(), order.end(), 0);
        std::sort(order.begin(), order.end(), [&](size_t a, size_t b) { return when(a) < when(b); });
        const auto together = [&](size_t a, size_t b) { return when(a) == when(b); };
        if (std::adjacent_find(order.begin(), order.end(), together) != order.end()) return refuse_if_sorted_by_layer();
        std::vector<Trace::Line> sorted;
        for (const size_t i : order) sorted.push_back(lines[i]);
        lines = std::move(sorted);
    }

    void refuse_if_sorted_by_layer() const {
        const std::vector<Trace::Line>& lines = trace_.lines;
        std::set<int> layers = {lines[0].layer};
        bool steps_within_a_layer = false;
        for (size_t i = 1; i < lines.size(); ++i) {
            const bool same_layer = lines[i].layer == lines[i - 1].layer;
            if (!same_layer && !layers.insert(lines[i].layer).second) return;
            steps_within_a_layer |= same_layer && steps_[i] != steps_[i - 1];
        }
        if (layers.size() > 1 && steps_within_a_layer)
            throw Error("its lines are sorted by layer and its steps repeat, so their order is lost: use the original");
    }

    void comment(std::string_view text) {
        if (text.substr(0, 14) != "# pymoe-trace ") return;
        for (std::string_view field : split(text, ' ')) {
            const auto pair = split(field, '=');
            if (pair.size() != 2) continue;
            if (pair[0] == "version" && number(pair[1], "version", 1000) > TraceWriter::kVersion) {
                throw Error("this trace is from a later pymoe: upgrade to read it");
            }
            if (pair[0] == "experts")
                trace_.experts = int(limit_ = number(pair[1], "experts", kMaxExpertsPerLayer + 1));
            if (pair[0] == "expert_bytes") trace_.expert_bytes = number(pair[1], "expert_bytes", 1ull << 40);
        }
    }

    void line(std::string_view text) {
        const auto fields = split(text, '\t');
        if (fields.size() < 3) throw Error("expected step, layer, P or D, and expert ids, separated by tabs");
        const uint64_t step = number(fields[0], "step", 1ull << 62);
        Trace::Line line;
        line.layer = int(number(fields[1], "layer", kMaxBlocks));
        if (fields.size() == 3) {  // the older form
            line.prompt = step == 0;
            line.route = ids(fields[2]);
        } else {
            if (trim(fields[2]) != "P" && trim(fields[2]) != "D") throw Error("the third column must be P or D");
            line.prompt = trim(fields[2]) == "P";
            line.route = ids(fields[3]);
        }
        for (size_t i = 4; i < std::min<size_t>(fields.size(), 6); ++i) {
            if (!trim(fields[i]).empty() && trim(fields[i]) != "-") line.predicted[i - 4] = ids(fields[i]);
        }
        trace_.lines.push_back(line);
        steps_.push_back(step);
    }

    Trace::Ids ids(std::string_view text) {
        text = trim(text);
        if (text.size() > 2 && text.front() == '"' && text.back() == '"')
            text = text.substr(1, text.size() - 2);  // spreadsheets
        const auto fields = split(text, ',');
        if (fields.size() > kMaxIdsPerLine) throw Error(format("more ids than the limit of %d", kMaxIdsPerLine));
        const Trace::Ids run{uint32_t(trace_.ids.size()), uint32_t(fields.size())};
        for (std::string_view field : fields) trace_.ids.push_back(int32_t(number(field, "expert id", limit_)));
        return run;
    }

    Trace& trace_;
    std::vector<uint64_t> steps_;  // by line
    uint64_t limit_ = kMaxExpertsPerLayer;
};

// Upstream's LLAMA_MOE_CACHE_TRACE: a header, then a record for each layer of each batch.
class UpstreamParser {
public:
    UpstreamParser(Trace& trace, std::string_view content) : trace_(trace), content_(content) {}

    void parse() {
        take<uint32_t>("the layer count", kMaxBlocks + 1);
        take<uint32_t>("top-k", kMaxIdsPerLine + 1);
        for (uint32_t groups = take<uint32_t>("the group count", kMaxBlocks + 1); groups > 0; --groups) group();
        size_t batch_start = 0;
        for (int previous = -1; at_ < content_.size();) {
            const int layer = take<uint32_t>("a layer", kMaxBlocks);
            if (layer <= previous) order_by_token(std::exchange(batch_start, trace_.lines.size()));
            record(previous = layer);
        }
        order_by_token(batch_start);
    }

private:
    template <class Number>
    Number take(const char* what, uint64_t limit = UINT64_MAX) {
        Number value;
        if (content_.size() - at_ < sizeof value) throw Error(format("byte %zu: the file ends before %s", at_, what));
        memcpy(&value, content_.data() + at_, sizeof value);
        if (limit != UINT64_MAX && value >= limit)
            throw Error(format("byte %zu: %s is past the limit of %" PRIu64, at_, what, limit - 1));
        at_ += sizeof value;
        return value;
    }

    void group() {
        take<uint32_t>("a device");
        trace_.experts = std::max<int>(trace_.experts, take<uint32_t>("the expert count", kMaxExpertsPerLayer + 1));
        for (uint32_t n = take<uint32_t>("a group's layer count", kMaxBlocks + 1); n > 0; --n)
            take<uint32_t>("a layer");
        for (int i = 0; i < 5; ++i) take<uint64_t>("a group's sizes");
        trace_.expert_bytes = 0;
        for (uint32_t n = take<uint32_t>("a tensor count", 17); n > 0; --n)
            trace_.expert_bytes += take<uint64_t>("a size", 1ull << 36);
    }

    void record(int layer) {
        const uint32_t top_k = take<uint32_t>("top-k", kMaxIdsPerLine + 1), count = take<uint32_t>("an id count");
        if (top_k == 0 || count % top_k != 0)
            throw Error(format("byte %zu: a record's ids do not make whole tokens", at_));
        for (uint32_t token = 0; token < count / top_k; ++token) {
            trace_.lines.push_back({layer, false, {uint32_t(trace_.ids.size()), top_k}, {}});
            token_of_line_.push_back(token);
            for (uint32_t i = 0; i < top_k; ++i)
                trace_.ids.push_back(take<uint32_t>("an expert id", kMaxExpertsPerLayer));
        }
    }

    void order_by_token(size_t first) {
        std::multimap<uint32_t, Trace::Line> by_token;
        for (size_t i = first; i < trace_.lines.size(); ++i) by_token.emplace(token_of_line_[i], trace_.lines[i]);
        for (const auto& entry : by_token) trace_.lines[first++] = entry.second;
    }

    Trace& trace_;
    const std::string_view content_;
    size_t at_ = 4;
    std::vector<uint32_t> token_of_line_;
};

void number_layers(Trace& trace) {
    if (trace.lines.empty()) throw Error("it holds no routes");
    std::vector<int> layer_of_block(kMaxBlocks, -1);
    for (const Trace::Line& line : trace.lines) layer_of_block[line.layer] = 0;
    for (int block = 0; block < kMaxBlocks; ++block) {
        if (layer_of_block[block] < 0) continue;
        layer_of_block[block] = int(trace.blocks.size());
        trace.blocks.push_back(block);
    }
    for (Trace::Line& line : trace.lines) {
        line.layer = layer_of_block[line.layer];
        trace.top_k = std::max<int>(trace.top_k, line.route.count);
    }
    trace.experts = std::max(trace.experts, 1 + *std::max_element(trace.ids.begin(), trace.ids.end()));
    if (int64_t(trace.experts) * int64_t(trace.blocks.size()) > kMaxExperts) {
        throw Error(format("%zu layers of %d experts are past the limit of %d in all", trace.blocks.size(),
                           trace.experts, kMaxExperts));
    }
}

}  // namespace

std::vector<size_t> Trace::token_starts() const {
    std::vector<size_t> starts;
    for (size_t i = 0; i < lines.size(); ++i) {
        if (i == 0 || lines[i].layer <= lines[i - 1].layer || lines[i].prompt != lines[i - 1].prompt)
            starts.push_back(i);
    }
    starts.push_back(lines.size());
    return starts;
}

int Trace::count_tokens(bool prompt) const {
    std::vector<int> by_layer(blocks.size());
    for (const Line& line : lines) by_layer[line.layer] += line.prompt == prompt;
    return *std::max_element(by_layer.begin(), by_layer.end());
}

Trace parse_trace(std::string_view content) {
    Trace trace;
    content.substr(0, 4) == "MCT1" ? UpstreamParser(trace, content).parse() : TextParser(trace).parse(content);
    number_layers(trace);
    return trace;
}

Trace read_trace(Environment& environment, const std::string& path) {
    const SharedFile file = environment.open(path);
    try {
        if (read_bytes(environment, file, 0, std::min<uint64_t>(4, file->size())) == "GGUF")
            throw Error("this is a model, not a trace");
        if (file->size() >= kMaxFileBytes) throw Error("it is larger than the limit of " + format_size(kMaxFileBytes));
        return parse_trace(read_bytes(environment, file, 0, file->size()));
    } catch (const Error& error) {
        throw Error(path + ": " + error.what());
    }
}

}  // namespace moe
