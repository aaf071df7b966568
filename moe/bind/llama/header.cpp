#include "bind/llama/header.h"

#include <algorithm>
#include <cstring>
#include <regex>

#include "engine/io/reader.h"
#include "ggml-cpp.h"
#include "gguf.h"
#include "llama-hparams.h"
#include "platform/platform.h"

namespace moe {
namespace {

constexpr uint64_t kMaxTensors = 1 << 20;
constexpr uint64_t kMaxKeys = 1 << 16;

// Per-layer values give their largest.
int read_count(const gguf_context* gguf, const std::string& name) {
    const int64_t key = gguf_find_key(gguf, name.c_str());
    if (key < 0) return 0;
    const bool list = gguf_get_kv_type(gguf, key) == GGUF_TYPE_ARRAY;
    const gguf_type type = list ? gguf_get_arr_type(gguf, key) : gguf_get_kv_type(gguf, key);
    const size_t count = list ? gguf_get_arr_n(gguf, key) : 1;
    if (count == 0) return 0;
    if (type == GGUF_TYPE_UINT16 && !list) return gguf_get_val_u16(gguf, key);
    if (type != GGUF_TYPE_UINT32 && type != GGUF_TYPE_INT32) return 0;
    const auto* values =
        static_cast<const uint32_t*>(list ? gguf_get_arr_data(gguf, key) : gguf_get_val_data(gguf, key));
    return int(std::min<uint32_t>(INT32_MAX, *std::max_element(values, values + count)));
}

// Upstream asserts these, which would end the process.
void check_counts(const gguf_context* gguf, const std::string& architecture, const std::string& path) {
    const auto check = [&](const char* key, int least, int most) {
        const std::string name = architecture + "." + key;
        const int count = read_count(gguf, name);
        if (gguf_find_key(gguf, name.c_str()) >= 0 && (count < least || count > most)) {
            throw Error(format("%s is damaged: its %s is %d, and the limits are %d and %d", path.c_str(), key, count,
                               least, most));
        }
        return count;
    };
    check("nextn_predict_layers", 0, check("block_count", 1, LLAMA_MAX_LAYERS));
    const int experts = check("expert_count", 0, LLAMA_MAX_EXPERTS);
    if (experts <= 1 && architecture.rfind("hunyuan", 0) == 0) return;  // its dense models fill these in at will
    check("expert_used_count", std::min(1, experts), experts);
    const int groups = check("expert_group_count", 0, std::max(0, experts - 1));
    if (groups <= 1) return;
    check("expert_group_used_count", 1, groups - 1);
    if (experts % groups)
        throw Error(format("%s is damaged: %d experts do not make %d groups", path.c_str(), experts, groups));
}

void read_metadata(const gguf_context* gguf, size_t shards, Header& header) {
    const std::string& path = header.shards[0]->path();
    const int expected = read_count(gguf, "split.count");
    if (expected > 1 && size_t(expected) != shards) {
        throw Error(format("%s is one of %d shards: name them NAME-00001-of-%05d.gguf and so on", path.c_str(),
                           expected, expected));
    }
    const int64_t key = gguf_find_key(gguf, "general.architecture");
    if (key < 0 || gguf_get_kv_type(gguf, key) != GGUF_TYPE_STRING) throw Error(path + " names no architecture");
    header.architecture = gguf_get_val_str(gguf, key);
    check_counts(gguf, header.architecture, path);
    header.top_k = read_count(gguf, header.architecture + ".expert_used_count");
    header.context_length = read_count(gguf, header.architecture + ".context_length");
    header.replay_tokens = read_count(gguf, "pymoe.replay_tokens");
}

// Refuses what is plainly not a whole GGUF file, before anything is allocated for its counts.
void check_gguf_preamble(const SharedFile& file) {
    const File& shard = *file;
    struct {
        char magic[4];
        uint32_t version;
        uint64_t tensors, keys;
    } start = {};
    const std::string bytes = read_bytes(system_environment(), file, 0, std::min<uint64_t>(sizeof start, shard.size()));
    memcpy(&start, bytes.data(), bytes.size());
    const char* path = shard.path().c_str();
    if (memcmp(&start, "version https://git-lfs", 23) == 0) {
        throw Error(format("%s is a Git LFS pointer, not the model: run git lfs pull", path));
    }
    if (memcmp(start.magic, GGUF_MAGIC, 4) != 0) throw Error(format("%s is not a GGUF file", path));
    if (shard.size() < sizeof start) throw Error(format("%s is truncated. Download it again", path));
    if (start.tensors > kMaxTensors || start.keys > kMaxKeys) {
        throw Error(format("%s is damaged: its header claims %" PRIu64 " tensors and %" PRIu64
                           " keys, and the limits are %" PRIu64 " and %" PRIu64,
                           path, start.tensors, start.keys, kMaxTensors, kMaxKeys));
    }
}

void read_shard(const std::string& path, size_t shards, Header& header) {
    const File& shard = *header.shards.emplace_back(system_environment().open(path));
    check_gguf_preamble(header.shards.back());
    ggml_context* described = nullptr;
    const gguf_context_ptr gguf(gguf_init_from_file(shard.lasting_name().c_str(), {true, &described}));
    if (!gguf) throw Error(path + " has a damaged or truncated GGUF header. Download it again");
    const ggml_context_ptr tensors(described);
    if (shards && header.shards.size() == 1) read_metadata(gguf.get(), shards, header);

    int64_t i = 0;
    for (ggml_tensor* t = ggml_get_first_tensor(described); t; t = ggml_get_next_tensor(described, t), ++i) {
        const uint64_t offset = gguf_get_data_offset(gguf.get()) + gguf_get_tensor_offset(gguf.get(), i);
        if (ggml_nbytes(t) > minus(shard.size(), offset)) {
            throw Error(format("%s is truncated: it ends at %s, before the end of %s. Download it again", path.c_str(),
                               format_size(shard.size()).c_str(), t->name));
        }
        header.tensors.push_back(
            {t->name, t->type, {t->ne[0], t->ne[1], t->ne[2]}, ggml_nbytes(t), int(header.shards.size()) - 1, offset});
    }
}

}  // namespace

std::vector<std::string> shard_paths(const std::string& path) {
    const size_t stem = minus(path.size(), strlen("-00001-of-00002.gguf"));
    const std::string ending = path.substr(stem);
    std::smatch match;
    if (!std::regex_match(ending, match, std::regex(R"(-\d{5}-of-(\d{5})\.gguf)"))) return {path};
    std::vector<std::string> paths;
    for (int i = 1, count = std::stoi(match[1]); i <= count; ++i) {
        paths.push_back(path.substr(0, stem) + format("-%05d-of-%05d.gguf", i, count));
    }
    return paths.empty() ? std::vector{path} : paths;
}

Header read_shards(const std::vector<std::string>& paths) {
    Header header;
    for (const std::string& path : paths) read_shard(path, 0, header);
    return header;
}

Header read_header(const std::string& path) {
    Header header;
    const auto paths = shard_paths(path);
    for (const std::string& shard : paths) {
        try {
            read_shard(shard, paths.size(), header);
        } catch (const Error& error) {
            if (paths.size() == 1) throw;
            throw Error(format("a shard of %zu is missing or bad: %s", paths.size(), error.what()));
        }
    }
    return header;
}

}  // namespace moe
