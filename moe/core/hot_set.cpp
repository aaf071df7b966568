// The format, version 1:
//
//   pymoe-hot-set 1
//   model <hash of the shards' sizes and times and the experts' layout>
//   <layer> <expert> <uses per million tokens>     one line each, hottest first
//   check <hash of everything above>
#include "core/hot_set.h"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

namespace moe {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFirstLine = "pymoe-hot-set 1\n";

std::string model_line(const Index& index) {
    std::string facts;
    for (const auto& shard : index.shards) facts += format("%lu %lu;", shard->size(), shard->modified_ns());
    for (const Layer& layer : index.layers)
        facts += format("%d %d %lu;", layer.block, layer.experts, layer.expert_bytes());
    return format("model %016lx\n", hash(facts));
}

std::string check_line(std::string_view body) {
    return format("check %016lx\n", hash(body));
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
    if (text.substr(0, prefix.size()) != prefix) return false;
    text.remove_prefix(prefix.size());
    return true;
}

}  // namespace

std::string hot_set_path(const Index& index) {
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    if (!(cache && *cache) && !(home && *home)) return "";
    const fs::path folder = cache && *cache ? fs::path(cache) : fs::path(home) / ".cache";
    return folder / "pymoe" / "hot" / format("%016lx.txt", hash(index.shards[0]->path()));
}

std::string encode_hot_set(const Index& index, const HotSet& experts) {
    std::string body = std::string(kFirstLine) + model_line(index);
    for (const HotExpert& hot : experts)
        body += format("%d %d %d\n", hot.layer, hot.expert, int(std::min(hot.heat, 9.f) * 1e6f));
    return body + check_line(body);
}

HotSet decode_hot_set(const Index& index, std::string_view text) {
    std::string_view body = text.substr(0, minus(text.size(), check_line("").size()));
    const bool intact = text.substr(body.size()) == check_line(body);
    if (!take_prefix(body, kFirstLine)) throw Error("it is not a hot set of a version that this pymoe knows");
    if (!intact) throw Error("it is damaged");
    if (!take_prefix(body, model_line(index)))
        throw Error("it was saved for another model, or before this one changed");

    HotSet experts;
    for (std::string_view line : split(trim(body), '\n')) {
        int layer = -1, expert = -1, heat = -1;
        if (line.empty()) continue;
        sscanf(std::string(line.substr(0, 40)).c_str(), "%9d %9d %9d", &layer, &expert, &heat);
        const bool known =
            layer >= 0 && layer < int(index.layers.size()) && expert >= 0 && expert < index.layers[layer].experts;
        if (!known || heat < 0) throw Error("it is damaged");
        experts.push_back({layer, expert, heat / 1e6f});
    }
    return experts;
}

HotSet load_hot_set(const Index& index, const std::string& path) {
    std::error_code ignored;
    if (!fs::exists(path, ignored)) return {};
    const Shard file(path);
    std::string text(std::min<uint64_t>(file.size(), 32 * (index.total_experts() + 8)), '\0');
    file.read(0, text.data(), text.size());
    return decode_hot_set(index, text);
}

void save_hot_set(const Index& index, const std::string& path, const HotSet& experts) {
    std::error_code ignored;
    fs::create_directories(fs::path(path).parent_path(), ignored);
    std::string draft = path + ".XXXXXX";
    const std::string text = encode_hot_set(index, experts);
    const int file = mkstemp(draft.data());
    const bool saved = file >= 0 && write(file, text.data(), text.size()) == ssize_t(text.size()) && fsync(file) == 0 &&
                       rename(draft.c_str(), path.c_str()) == 0;
    const int error = errno;
    if (file >= 0) close(file);
    if (saved) return;
    if (file >= 0) unlink(draft.c_str());
    throw Error("cannot save the hot set to " + path + ": " + describe_errno(error));
}

}  // namespace moe
