// A stand-in for the CUDA runtime. Nothing that is queued runs until the host waits for it, so a missing wait shows as
// wrong bytes, and work that would wait for the host as a wait that nothing ends.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>
#include <random>
#include <utility>
#include <vector>

#include "backends/copy_order.h"
#include "backends/cuda/card.h"

#define REQUIRE(condition) ((condition) ? void() : GGML_ABORT("%s", #condition))

struct Faults {
    std::atomic<bool> no_room{false}, refuse_copies{false}, twin_differs{false};
    std::atomic<int> pins_left{0};
};
inline Faults faults;

// Its lanes run as late as they may, in random turns.
struct ggml_copy_queue {
    using Order = moe::CopyOrder;

    uint64_t submit(const ggml_copy* copies, size_t count, bool to_device) {
        const std::lock_guard lock(mutex);
        const Order::Queued queued = order.add(copies, count, to_device, finished);
        const uint32_t others = finished[!queued.lane] + lanes[!queued.lane].size();
        lanes[queued.lane].push_back({{copies, copies + count}, to_device, queued.after_the_other ? others : 0});
        return queued.ticket;
    }

    bool has_landed(uint64_t ticket) {
        const std::lock_guard lock(mutex);
        return order.has_landed(ticket, finished);
    }

    bool wait(uint64_t ticket, bool for_own) {
        for (const std::lock_guard lock(mutex);
             !(for_own ? order.has_landed(ticket, finished) : order.is_done(ticket, finished));) {
            REQUIRE(!lanes[0].empty() || !lanes[1].empty());
            const int lane = random() % 2;
            if (lanes[lane].empty() || lanes[lane].front().after > finished[!lane]) continue;
            const auto& [copies, to_device, after] = lanes[lane].front();
            for (const ggml_copy& copy : copies) {
                void* const slot = static_cast<char*>(copy.tensor->data) + copy.offset;
                memcpy(to_device ? slot : copy.host, to_device ? copy.host : slot, copy.bytes);
            }
            lanes[lane].pop_front();
            ++finished[lane];
        }
        return true;
    }

    struct Call {
        std::vector<ggml_copy> copies;
        bool to_device;
        uint32_t after;
    };
    std::mutex mutex;
    std::minstd_rand random;
    Order order;
    Order::Finished finished = {};
    std::deque<Call> lanes[2];
    std::deque<std::vector<char>> pinned;
};

inline const ggml_copy_calls kFakeCopyCalls = {
    [](const ggml_tensor*) -> void* { return nullptr; },
    [](const ggml_tensor*) { return new ggml_copy_queue; },
    [](ggml_copy_queue* queue, size_t bytes) -> void* {
        return faults.pins_left-- > 0 ? queue->pinned.emplace_back(bytes).data() : nullptr;
    },
    [](ggml_copy_queue*, void*) {},
    [](ggml_copy_queue* queue, const ggml_copy* copies, size_t count, bool to_device) {
        return faults.refuse_copies ? 0 : queue->submit(copies, count, to_device);
    },
    [](ggml_copy_queue* queue, uint64_t ticket) { return queue->wait(ticket, false); },
    [](ggml_copy_queue* queue) { delete queue; },
    [](ggml_copy_queue*, void*, size_t) { return true; },
    [](ggml_copy_queue* queue, uint64_t ticket) { return queue->has_landed(ticket); },
    [](ggml_copy_queue* queue, uint64_t ticket) { return queue->wait(ticket, true); },
};

// This card's rows are one block long, and its scales are powers of two, so its sums are exact in any order.
constexpr int kWidth = 32;

inline float quantize(const float* row, int8_t* quants) {
    float scale = 1;
    while (std::any_of(row, row + kWidth, [&](float value) { return std::abs(value) > 127 * scale; })) scale *= 2;
    std::transform(row, row + kWidth, quants, [&](float value) { return int8_t(value / scale); });
    return scale;
}

inline float finish(const moe::cuda::Epilogue& epilogue, size_t bias_at, float sum, const float* gate_sum) {
    return sum + (epilogue.bias ? epilogue.bias[bias_at] : 0) + (gate_sum ? epilogue.limit * *gate_sum : 0);
}

class FakeCard final : public moe::cuda::Card {
public:
    using Work = std::function<void()>;
    using Chunk = std::vector<Work>;
    using Memory = moe::cuda::Memory;

    // With this a launch runs at once, as far as it can: a real card may be either early or late.
    bool eager = false;
    int merges = 0, fetches = 0;  // of the CPU's rows, and of inputs for it alone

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
            for (uint32_t row = 0; post.quantized.quants && row < post.input.count(); ++row)
                send(post.input, row, post.quantized);
            *post.arrived = 1;
        });
    }
    void exchange(const moe::cuda::Exchange& exchange) override {
        REQUIRE(!capturing_ && exchange.count > 0);
        ++(exchange.sums ? merges : fetches);
        enqueue([e = exchange] {
            for (uint32_t i = 0; i < e.count; ++i) {
                const auto [row, expert] = e.listed[i];
                for (size_t column = 0, at = row * kWidth; e.sums && column < kWidth; ++column, ++at)
                    row_of(e.rows, row)[column] = finish(e.epilogue, expert * kWidth + column, e.sums[at],
                                                         e.gate_sums ? e.gate_sums + at : nullptr);
                if (e.arrived) send(e.rows, row, e.quantized);
            }
            if (e.arrived) *e.arrived = 1;
        });
    }
    void upload(void* to, const void* from, size_t bytes) override { copy(to, from, bytes); }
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

private:
    static float* row_of(const moe::cuda::Rows& rows, uint32_t row) {
        return rows.data + row / rows.per_token * rows.token_stride + row % rows.per_token * rows.stride;
    }
    static void send(const moe::cuda::Rows& rows, uint32_t row, moe::cuda::Quantized into) {
        into.halves[2 * row] = ggml_fp32_to_fp16(quantize(row_of(rows, row), into.quants + row * kWidth));
    }

    void run_next() {
        REQUIRE(!queued_.empty());
        queued_.front()();
        queued_.pop_front();
    }

    bool capturing_ = false;
    Chunk captured_;
    std::deque<Work> queued_;
};
