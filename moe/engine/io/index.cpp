#include "engine/io/index.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>

namespace moe {
namespace {

// In the order in which upstream's graph uses them.
constexpr std::array<std::string_view, 4> kRoles = {"ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps",
                                                    "ffn_down_exps"};

size_t role_of(const std::string& name) {
    const auto fields = split(name, '.');
    if (fields.size() != 4 || fields[0] != "blk" || fields[3] != "weight") return kRoles.size();
    return std::find(kRoles.begin(), kRoles.end(), fields[2]) - kRoles.begin();
}

void check(const TensorEntry& tensor, const Layer& layer, const File& shard) {
    const char *file = shard.path().c_str(), *name = tensor.name.c_str();
    if (layer.block >= kMaxBlocks) throw Error(format("%s: %s is past the limit of %d layers", file, name, kMaxBlocks));
    if (tensor.shape[2] < 1 || tensor.shape[2] > kMaxExpertsPerLayer || tensor.bytes == 0) {
        throw Error(format("%s: %s is empty or past the limit of %d experts a layer", file, name, kMaxExpertsPerLayer));
    }
    if (layer.parts.size() == kMaxParts || (!layer.parts.empty() && tensor.shape[2] != layer.experts)) {
        throw Error(format("%s: %s does not match the other expert tensors of its layer", file, name));
    }
    if (tensor.offset > shard.size() || tensor.bytes > shard.size() - tensor.offset) {
        throw Error(format("%s is truncated: %s lies past its end. Download it again", file, name));
    }
}

}  // namespace

std::optional<int> expert_block(const std::string& name) {
    int block = 0;
    if (role_of(name) == kRoles.size()) return {};
    const auto [end, error] = std::from_chars(name.data() + 4, name.data() + name.size(), block);
    return error == std::errc() && *end == '.' && block >= 0 ? std::optional(block) : std::nullopt;
}

uint64_t Layer::expert_bytes() const {
    uint64_t sum = 0;
    for (const Part& part : parts) sum += part.bytes;
    return sum;
}

Index::Index(Shards files, const std::vector<TensorEntry>& tensors, int used) : shards(std::move(files)), top_k(used) {
    std::map<int, std::map<size_t, const TensorEntry*>> blocks;
    for (const TensorEntry& tensor : tensors) {
        if (const auto block = expert_block(tensor.name)) blocks[*block][role_of(tensor.name)] = &tensor;
    }
    std::map<std::vector<int64_t>, int> classes;
    for (const auto& [block, roles] : blocks) {
        Layer& layer = layers.emplace_back();
        layer.block = block;
        std::vector<int64_t> signature;
        for (const auto& [role, tensor] : roles) {
            check(*tensor, layer, *shards.at(tensor->shard));
            layer.experts = int(tensor->shape[2]);
            layer.parts.push_back({*tensor, tensor->bytes / layer.experts});
            signature.insert(signature.end(), {tensor->type, tensor->shape[0], tensor->shape[1]});
        }
        layer.size_class = classes.emplace(signature, int(classes.size())).first->second;
        experts = std::max(experts, layer.experts);
    }
    if (int64_t(experts) * int64_t(layers.size()) > kMaxExperts) {
        throw Error(format("%s has more experts than the limit of %d", shards[0]->path().c_str(), kMaxExperts));
    }
}

int Index::total_experts() const {
    int sum = 0;
    for (const Layer& layer : layers) sum += layer.experts;
    return sum;
}

uint64_t Index::total_bytes() const {
    uint64_t sum = 0;
    for (const Layer& layer : layers) sum += layer.experts * layer.expert_bytes();
    return sum;
}

uint64_t Index::largest_part() const {
    uint64_t largest = 0;
    for (const Layer& layer : layers) {
        for (const Part& part : layer.parts) largest = std::max(largest, part.bytes);
    }
    return largest;
}

uint32_t Index::alignment() const {
    uint32_t largest = 1;
    for (const auto& shard : shards) largest = std::max(largest, shard->alignment());
    return largest;
}

bool Index::direct() const {
    for (const Layer& layer : layers) {
        for (const Part& part : layer.parts) {
            if (!shards[part.tensor.shard]->direct(part.tensor.offset, part.tensor.bytes)) return false;
        }
    }
    return true;
}

std::string Index::name_part() const {
    std::string name;
    for (size_t i = 0; partial && i < layers.size(); ++i) name += format("\n%d", layers[i].block);
    return name;
}

int Index::layer_of_block(int block) const {
    const auto found =
        std::partition_point(layers.begin(), layers.end(), [&](const Layer& l) { return l.block < block; });
    return found != layers.end() && found->block == block ? int(found - layers.begin()) : -1;
}

}  // namespace moe
