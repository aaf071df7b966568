// Drives a streamer as the backends do, and checks every lease's bytes.
#pragma once

#include "engine/stream/streamer.h"
#include "tests/fake_gpu.h"
#include "tests/toy_model.h"

namespace moe::test {

enum class Slots { Host, Gpu, DuplexGpu };

class Rig {
public:
    // Adds the mirrors that the settings name. With idle slots, a GPU has memory of its own.
    Rig(Environment& environment, const ToyModel& model, Index index, const Settings& settings,
        Slots slots = Slots::Host, std::vector<Mirror> mirrors = {}, double idle_share = 0,
        uint64_t binding_bytes = UINT64_MAX);

    // Each router scores the experts by its input's values.
    void describe_routers();
    // Returns the ids that got their expert's own bytes in every part. Zeros, or slot -1, are the only other outcome
    // allowed.
    int run_layer(int layer, const std::vector<int32_t>& ids, const std::vector<float>& input = {});
    // A batch that uses the same experts in every layer. Returns the error.
    std::string run(const std::vector<int32_t>& ids, Streamer::Batch batch = {});
    // `drift` is how much of each layer's input is new, so at 0 predictions are perfect.
    // Returns the distinct experts that it asked for, or -1 if the batch failed.
    int run_random(std::minstd_rand& random, int tokens, float drift, Streamer::Batch batch = {});

    // A prompt of several micro-batches, in stages. Returns how many it took, or 0 if they do not fit.
    using Routes = std::function<std::vector<int32_t>(int layer, int micro_batch)>;
    int run_pass(int micro_batches, const Routes& routes);

    // The same, while it keeps things in up to so many bytes of the GPU's slots. Returns how many slots it had.
    int run_shelved_pass(uint64_t bytes, int micro_batches, const Routes& routes);

    Stats& stats() { return streamer->stats(); }
    uint64_t used() { return stats().hits + stats().prefetch_hits + stats().misses; }
    int count_lines(const char* piece);

    std::function<void()> compute = [] {};  // runs wherever a backend would take time
    bool cpu_helps = false;                 // a GPU, in batches of up to eight tokens
    std::function<void(uint64_t bytes)> compute_on_cpu = [](uint64_t) {};
    std::string error;  // of the last random batch that failed
    std::atomic<int> rewrites{0};
    int loans = 0;  // experts of which the card took only the last part
    const ToyModel& model;
    const Index index;
    const Layout layout;
    const std::shared_ptr<FakeWire> wire = std::make_shared<FakeWire>();
    std::vector<std::shared_ptr<FakeGpu>> gpus;

private:
    using Leased = std::vector<const uint8_t*>;

    Leased lease_on_host(int pass, int part, const std::vector<int32_t>& ids);
    Leased lease_on_gpu(int layer, int pass, int part, size_t count);
    void start_cpu_share(int layer, int part);
    bool matches(int layer, int expert, int part, const uint8_t* data) const;

    bool was_at_home_ = false;  // the last layer, which then counts as one token
    int shared_layer_ = 0;
    std::vector<int32_t> shared_;
    std::vector<uint8_t> matched_;  // by position in that

    std::mutex log_mutex_;
    std::vector<std::string> lines_;

public:
    std::unique_ptr<Streamer> streamer;
};

}  // namespace moe::test
