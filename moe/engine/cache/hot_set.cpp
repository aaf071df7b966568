// The format, version 1:
//
//   pymoe-hot-set 1
//   model <hash of the shards' sizes and times and the experts' layout>
//   <layer> <expert> <uses per million tokens>     one line each, hottest first
//   check <hash of everything above>
#include "engine/cache/hot_set.h"

#include <algorithm>

namespace moe {
namespace {

constexpr std::string_view kFirstLine = "pymoe-hot-set 1\n";

std::string model_line(const Index& index) {
    std::string facts;
    for (const auto& shard : index.shards)
        facts += format("%" PRIu64 " %" PRIu64 ";", shard->size(), shard->facts().modified_ns);
    for (const Layer& layer : index.layers)
        facts += format("%d %d %" PRIu64 ";", layer.block, layer.experts, layer.expert_bytes());
    return format("model %016" PRIx64 "\n", hash(facts));
}

std::string check_line(std::string_view body) {
    return format("check %016" PRIx64 "\n", hash(body));
}

bool take_prefix(std::string_view& text, std::string_view prefix) {
    if (text.substr(0, prefix.size()) != prefix) return false;
    text.remove_prefix(prefix.size());
    return true;
}

}  // namespace

std::string hot_set_path(Environment& environment, const Index& index) {
    const std::string folder = environment.cache_folder();
    return folder.empty()
               ? ""
               : folder + format("/hot/%016" PRIx64 ".txt", hash(index.shards[0]->path() + index.name_part()));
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

HotSet load_hot_set(Environment& environment, const Index& index, const std::string& path,
                    const Impatience& impatient) {
    if (!environment.exists(path)) return {};
    const SharedFile file = environment.open(path);
    const uint64_t bytes = std::min<uint64_t>(file->size(), 32 * (index.total_experts() + 8));
    return decode_hot_set(index, read_bytes(environment, file, 0, bytes, impatient));
}

}  // namespace moe
