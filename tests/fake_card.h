// A stand-in for the CUDA runtime. Nothing that is queued runs until the host waits for it, so a missing wait shows as
// wrong bytes, and work that would wait for the host as a wait that nothing ends.
#pragma once

#include <algorithm>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <utility>
#include <vector>

#include "backends/cuda/card.h"

#define REQUIRE(condition) ((condition) ? void() : GGML_ABORT("%s", #condition))

struct Faults {
    std::atomic<bool> no_room{false}, refuse_copies{false};
};
inline Faults faults;

struct ggml_copy_queue {
    bool finish(uint64_t ticket) {
        const std::lock_guard lock(mutex);
        REQUIRE(ticket <= done + pending.size());
        for (; done < ticket; ++done, pending.pop_front()) pending.front()();
        return true;
    }

    std::mutex mutex;
    std::deque<std::function<void()>> pending;
    uint64_t done = 0;
    std::deque<std::vector<char>> pinned;
};

inline const ggml_copy_calls kFakeCopyCalls = {
    [](const ggml_tensor*) -> void* { return nullptr; },
    [](const ggml_tensor*) { return new ggml_copy_queue; },
    [](ggml_copy_queue* queue, size_t bytes) -> void* { return queue->pinned.emplace_back(bytes).data(); },
    [](ggml_copy_queue*, void*) {},
    [](ggml_copy_queue* queue, const ggml_copy* first, size_t count, bool to_device) -> uint64_t {
        if (faults.refuse_copies) return 0;
        const std::lock_guard lock(queue->mutex);
        queue->pending.push_back([copies = std::vector(first, first + count), to_device] {
            for (const ggml_copy& copy : copies) {
                void* const slot = static_cast<char*>(copy.tensor->data) + copy.offset;
                memcpy(to_device ? slot : copy.host, to_device ? copy.host : slot, copy.bytes);
            }
        });
        return queue->done + queue->pending.size();
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return queue->finish(ticket); },
    [](ggml_copy_queue* queue) { delete queue; },
    [](ggml_copy_queue*, void*, size_t) { return true; },
};

class FakeCard final : public moe::cuda::Card {
public:
    using Work = std::function<void()>;
    using Chunk = std::vector<Work>;
    using Memory = moe::cuda::Memory;

    // With this a launch runs at once, as far as it can: a real card may be either early or late.
    bool eager = false;
    int follows = 0;

    void enqueue(Work work) {
        if (capturing_) return captured_.push_back(std::move(work));
        queued_.push_back(std::move(work));
        if (eager) synchronize();
    }
    void begin_capture() { capturing_ = true; }
    Chunk end_capture() {
        capturing_ = false;
        return std::exchange(captured_, {});
    }
    void launch(const Chunk& chunk) {
        for (const Work& work : chunk) enqueue(work);
    }

    Memory allocate(size_t bytes) override {
        return faults.no_room ? nullptr : Memory(new char[bytes](), std::default_delete<char[]>());
    }
    Memory pin(size_t bytes) override { return allocate(bytes); }

    void post(const moe::cuda::Post& post) override {
        enqueue([post] {
            for (const auto& [from, to, width, rows, stride] : post.parcels) {
                for (size_t row = 0; row < rows; ++row) std::copy_n(from + row * stride, width, to + row * width);
            }
            *post.arrived = 1;
        });
    }
    void copy(void* to, const void* from, size_t bytes) override {
        enqueue([=] { memcpy(to, from, bytes); });
    }
    void copy_rows(void* to, const void* from, const int32_t* slots, size_t rows, size_t bytes) override {
        enqueue([=] {
            for (size_t row = 0; row < rows; ++row) {
                if (slots[row] < 0) continue;
                memcpy(static_cast<char*>(to) + row * bytes, static_cast<const char*>(from) + row * bytes, bytes);
            }
        });
    }
    void clear(void* memory, size_t bytes) override {
        enqueue([=] { memset(memory, 0, bytes); });
    }

    void wait_for(const std::atomic<uint32_t>& arrived) override {
        REQUIRE(!capturing_);
        while (!arrived) run_next();
    }
    void synchronize() override {
        REQUIRE(!capturing_);
        while (!queued_.empty()) run_next();
    }
    void follow(ggml_copy_queue* queue, uint64_t ticket) override {
        REQUIRE(!capturing_);
        ++follows;
        enqueue([=] { queue->finish(ticket); });
    }

private:
    void run_next() {
        REQUIRE(!queued_.empty());
        queued_.front()();
        queued_.pop_front();
    }

    bool capturing_ = false;
    Chunk captured_;
    std::deque<Work> queued_;
};
