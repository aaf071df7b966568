// Streams the experts of any ggml graph. It needs no libllama: give it weight tensors without data and where their
// bytes lie, and run each graph between begin_batch() and end_batch().
#pragma once

#include <deque>
#include <map>

#include "bind/ggml/sparse_buffer.h"
#include "bind/ggml/transfers.h"
#include "bind/ggml/twins.h"
#include "engine/stream/streamer.h"
#include "ggml-cpp.h"
#include "include/expert_stream.h"

namespace moe {

class StreamedWeights {
public:
    struct Options {
        Settings settings;
        DeviceChoice choice;
        std::vector<std::string> shard_names;  // as the user knows them, for finding mirrors
        uint64_t available_ram = UINT64_MAX;
        std::optional<uint64_t> pinnable;  // unset: what the device says
        bool may_repack = false;
        bool dry = false;  // only lay the slots out, for measuring
        Log log;
    };
    // What a layer's graph looks like, as far as the calls need to know.
    struct Routing {
        std::atomic<bool> tapped{false};  // the predictor's input is the matmul's fourth source
        std::atomic<bool> logits{false};  // the probabilities have yet to go through a softmax
        int input_width = 0;
    };
    using Placeholders = std::map<std::string, ggml_tensor*>;

    // Gives each of the index's tensors a stream, and a buffer on its device. Throws an Error.
    StreamedWeights(Environment& environment, Index index, const Placeholders& placeholders, Options options);

    void begin_batch(Streamer::Batch batch);
    // Call once the graph has finished. Returns the error, or nothing.
    std::string end_batch() { return streamer_->end_batch(); }

    const Index& index() const { return index_; }
    const Layout& layout() const { return layout_; }
    const std::vector<ggml_backend_dev_t>& devices() const { return devices_; }
    ggml_backend_dev_t device_of(const Bank& bank) const { return devices_[bank.placement.device]; }
    // Null for a bank in RAM.
    const ggml_expert_bank* bank(int number, int part) const { return banks_[number][part]; }
    // Null for a device without a bank of its own memory.
    Transfers* transfers(ggml_backend_dev_t device) const;
    // Where a context on that device leaves the memory that it does not use yet. Null if no expert could have it.
    struct IdlePool {
        int number;  // for IdleMemory
        std::shared_ptr<PieceStock> stock;
        uint64_t slack_bytes;  // the banks take whole pieces
    };
    const IdlePool* idle_pool(ggml_backend_dev_t device) const;
    Routing& routing(int layer) { return routing_[layer]; }
    // Null if dry.
    Streamer* streamer() const { return streamer_.get(); }
    Report report() const;

    static StreamedWeights& of(const ggml_expert_stream* stream) {
        return *static_cast<StreamedWeights*>(stream->owner);
    }
    // True if these ids have yet to be handed over.
    bool claim(int layer, const ggml_tensor* ids);

private:
    struct Stream : ggml_expert_stream {
        explicit Stream(const ggml_expert_stream& fields) : ggml_expert_stream(fields) {}
        ~Stream() { ggml_expert_stream_unregister(this); }
    };

    void open_idle_pools(const Settings& settings);
    Stores make_stores(Options& options);
    void connect(const Placeholders& placeholders, bool dry);
    void admit_twins(const Settings& settings, const Log& log);
    bool connect_repacking(const Placeholders& placeholders, const Stores& stores);

    const Index index_;
    std::vector<ggml_backend_dev_t> devices_;  // Placement::device counts in here
    Layout layout_;
    std::vector<std::array<const ggml_expert_bank*, kMaxParts>> banks_;
    std::map<ggml_backend_dev_t, std::shared_ptr<Transfers>> transfers_;
    std::map<ggml_backend_dev_t, IdlePool> idle_pools_;
    std::vector<ggml_backend_buffer_ptr> empty_buffers_;
    std::deque<Stream> streams_;
    std::deque<Routing> routing_;
    Twins twins_;
    int claimed_layer_ = -1;
    const ggml_tensor* claimed_ids_ = nullptr;
    std::unique_ptr<Streamer> streamer_;  // last: its threads use the buffers
};

extern const ggml_expert_calls kExpertCalls;

// The substituting top-k, from [tokens][experts] tensors. `input` is for the predictor, or null.
ggml_tensor* build_choice(ggml_context* context, const ggml_expert_stream* experts, int64_t top_k,
                          ggml_tensor* selection, ggml_tensor* probabilities, ggml_tensor* input);

}  // namespace moe
