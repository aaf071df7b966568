// A small model file whose every byte follows from its offset, and a streamer on it.
#pragma once

#include <doctest/doctest.h>

#include <filesystem>
#include <fstream>

#include "core/streamer.h"
#include "tests/fake_drive.h"

namespace moe::test {

class Folder {
public:
    Folder() : path_(std::filesystem::temp_directory_path() / "moe-test-XXXXXX") { REQUIRE(mkdtemp(path_.data())); }
    ~Folder() { std::filesystem::remove_all(path_); }

    const std::string& path() const { return path_; }
    std::string write(const std::string& name, const std::string& content) const {
        const std::filesystem::path file = path_ + "/" + name;
        std::filesystem::create_directories(file.parent_path());
        std::ofstream(file, std::ios::binary) << content;
        return file;
    }

private:
    std::string path_;
};

inline uint8_t byte_at(int shard, uint64_t offset) {
    return uint8_t(((offset + 7919 * shard) * 0x9E3779B97F4A7C15) >> 56);
}

// Two shards and two size classes. Nothing is aligned, and each file ends with an expert's last byte.
struct ToyModel {
    explicit ToyModel(int layers = 4, int experts = 8, int top_k = 2) {
        uint64_t ends[2] = {96, 4128};
        for (int layer = 0; layer < layers; ++layer) {
            for (const std::string role : {"down", "gate", "up"}) {
                const int64_t bytes = role == "down" && layer % 2 ? 9120 : 5024;
                const int shard = layer * 2 / layers;
                tensors.push_back({format("blk.%d.ffn_%s_exps.weight", layer + 1, role.c_str()),
                                   0,
                                   {bytes, 1, experts},
                                   uint64_t(bytes * experts),
                                   shard,
                                   ends[shard]});
                ends[shard] += bytes * experts;
            }
        }
        for (int shard = 0; shard < 2; ++shard) {
            std::string content(ends[shard], 0);
            for (uint64_t i = 0; i < content.size(); ++i) content[i] = char(byte_at(shard, i));
            shards.push_back(std::make_shared<Shard>(folder.write(format("shard%d", shard), content)));
        }
        index.emplace(shards, tensors, top_k);
    }

    bool matches(int layer, int expert, int part, const uint8_t* data, int added) const {
        const Part& p = index->layers[layer].parts[part];
        for (uint64_t i = 0; i < p.bytes; ++i) {
            if (data[i] != uint8_t(byte_at(p.tensor.shard, p.offset(expert) + i) + added)) return false;
        }
        return true;
    }

    Folder folder;
    Shards shards;
    std::vector<TensorEntry> tensors;
    std::optional<Index> index;
};

// Like a GPU's: the drive cannot write to it, and copies to and from the RAM tier happen only at flush().
class CopyingStore final : public Store {
public:
    CopyingStore(const Layer& like, int slots) {
        for (const Part& part : like.parts) parts_.emplace_back(slots, std::vector<uint8_t>(part.bytes));
    }

    const uint8_t* data(int slot, int part) const { return parts_[part][slot].data(); }
    void write(int slot, int part, uint64_t at, const uint8_t* data, size_t size) override {
        memcpy(&parts_[part][slot][at], data, size);
    }
    void download(int slot, int part, uint8_t* into) override {
        copies_.push_back({into, data(slot, part), parts_[part][slot].size()});
    }
    void upload(int slot, int part, const uint8_t* from) override {
        copies_.push_back({parts_[part][slot].data(), from, parts_[part][slot].size()});
    }
    uint8_t* allocate_tier(uint64_t bytes) override { return tiers_.emplace_back(bytes).data(); }
    void flush() override {
        for (; !copies_.empty(); copies_.pop_back())
            memcpy(copies_.back().to, copies_.back().from, copies_.back().size);  // in no promised order
    }

private:
    struct Copy {
        uint8_t* to;
        const uint8_t* from;
        size_t size;
    };
    std::vector<std::vector<std::vector<uint8_t>>> parts_;
    std::vector<std::vector<uint8_t>> tiers_;
    std::vector<Copy> copies_;
};

inline Settings settings_of(std::vector<std::string> assignments) {
    std::vector<const char*> list = {"ONEBIT_MOE_WARM=0", "ONEBIT_MOE_CHUNK_KB=4"};
    for (std::string& each : assignments) list.push_back(each.insert(0, "ONEBIT_MOE_").c_str());
    list.push_back(nullptr);
    return parse_settings(variables_from(list.data()));
}

// Drives a streamer as the backends do, and checks every lease's bytes.
struct Rig {
    static constexpr int kRewrittenPart = 2;  // host slots add 1 to its bytes, so a rewrite done twice or never shows

    Rig(const ToyModel& toy, const Settings& settings, bool on_gpu, const DriveFactory& drive)
        : model(toy),
          layout(lay_out(*toy.index, std::vector(toy.index->layers.size(), Placement{0, !on_gpu}), *settings.slots,
                         settings.per_layer)) {
        const Log log = [this](const std::string& line) {
            const std::lock_guard lock(log_mutex);
            lines.push_back(line);
        };
        Stores stores;
        add_host_stores(*toy.index, layout, UINT64_MAX, false, log, stores);
        for (size_t i = 0; i < stores.size(); ++i) {
            const Layer& like = toy.index->layers[layout.banks[i].layers[0]];
            if (on_gpu) {
                stores[i].reset(gpu.emplace_back(new CopyingStore(like, layout.banks[i].slots)));
            } else {
                static_cast<HostStore&>(*stores[i]).on_arrival(kRewrittenPart, [&like](uint8_t* data) {
                    std::for_each(data, data + like.parts[kRewrittenPart].bytes, [](uint8_t& byte) { ++byte; });
                });
            }
        }
        streamer = std::make_unique<Streamer>(settings, *toy.index, layout, std::move(stores), drive, log);
    }

    // Returns the ids that got their expert's own bytes in every part. Zeros, or slot -1, are the only other outcome
    // allowed.
    int run_layer(int layer, const std::vector<int32_t>& ids, const std::vector<float>& input = {}) {
        const int top_k = model.index->top_k;
        streamer->route(layer, ids.data(), top_k * sizeof(int32_t), top_k, int(ids.size()) / top_k,
                        {input.data(), input.size()});
        std::vector<int> good_parts(ids.size());
        for (int part = 0; part < kMaxParts; ++part) {
            for (int pass = 0; pass < streamer->passes(); ++pass) {
                const auto leased =
                    gpu.empty() ? lease_on_host(pass, part, ids) : lease_on_gpu(layer, pass, part, ids.size());
                streamer->look_ahead();  // starts other reads, which must leave these bytes alone
                for (size_t i = 0; i < ids.size(); ++i) {
                    if (!leased[i]) continue;
                    const bool own =
                        model.matches(layer, ids[i], part, leased[i], gpu.empty() && part == kRewrittenPart);
                    REQUIRE((own || (gpu.empty() && std::count(leased[i], leased[i] + 5024, 0) == 5024)));
                    good_parts[i] += own;
                }
            }
        }
        return int(std::count(good_parts.begin(), good_parts.end(), kMaxParts));
    }

    // One token that uses the same experts in every layer. Returns the error.
    std::string run_token(const std::vector<int32_t>& ids, Cache::Impatience cancelled = {}) {
        streamer->begin_batch({int(ids.size()) / model.index->top_k, false, cancelled});
        size_t served = 0;
        for (size_t layer = 0; layer < model.index->layers.size(); ++layer) served += run_layer(int(layer), ids);
        const std::string error = streamer->end_batch();
        if (error.empty()) REQUIRE(served == ids.size() * model.index->layers.size());
        return error;
    }

    std::vector<const uint8_t*> lease_on_host(int pass, int part, const std::vector<int32_t>& ids) {
        std::vector<const uint8_t*> leased(ids.size());
        streamer->pin(pass, part);
        for (size_t position = 0; position < streamer->lease().experts.size(); ++position) {
            const uint8_t* data = streamer->wait(int(position), part);
            for (size_t i = 0; i < ids.size(); ++i)
                leased[i] = ids[i] == streamer->lease().experts[position] ? data : leased[i];
        }
        return leased;
    }

    std::vector<const uint8_t*> lease_on_gpu(int layer, int pass, int part, size_t count) {
        std::vector<int32_t> slots(count);
        std::vector<const uint8_t*> leased;
        streamer->remap(pass, part, part + 1, slots.data());
        for (int32_t slot : slots)
            leased.push_back(slot < 0 ? nullptr : gpu[layout.bank_of_layer[layer]]->data(slot, part));
        return leased;
    }

    Stats& stats() { return streamer->stats(); }

    const ToyModel& model;
    const Layout layout;
    std::mutex log_mutex;
    std::vector<std::string> lines;
    std::vector<CopyingStore*> gpu;
    std::unique_ptr<Streamer> streamer;
};

// MOE_TEST_ROUNDS multiplies the seeded tests' length.
inline int rounds(int usual) {
    return usual * (getenv("MOE_TEST_ROUNDS") ? atoi(getenv("MOE_TEST_ROUNDS")) : 1);
}

inline bool contains(const std::string& text, const char* piece) {
    return text.find(piece) != std::string::npos;
}

template <class Action>
std::string error_of(Action action) {
    try {
        action();
    } catch (const Error& error) {
        return error.what();
    }
    return "";
}

}  // namespace moe::test
