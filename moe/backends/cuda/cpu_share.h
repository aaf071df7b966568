// The rows of a matmul that the CPU computes for the card.
//
// The card's own kernel runs as ever, on zeros for those experts. The twin works from the input as the card has
// quantized it, and a small kernel then applies the biases and the gate to its sums, and writes them over those rows.
// It also sends them back, quantized, since they are often the next matmul's input.
#pragma once

#include <bitset>

#include "backends/cuda/card.h"
#include "backends/cuda/twin/twin.h"
#include "include/expert_stream.h"

namespace moe::cuda {

Rows rows_of(const ggml_tensor* tensor);

class CpuShare {
public:
    // Pinned memory for quantized rows.
    struct Box {
        static size_t bytes_for(const Rows& rows);
        Box() = default;
        Box(char* memory, const Rows& rows);

        std::atomic<uint32_t>* arrived = nullptr;
        Quantized values = {};
    };
    // It outlives the tensors, which it only tells apart.
    struct Matmul {
        const ggml_tensor *input_tensor, *result_tensor;
        Rows input, result;
        ggml_type type;
        Epilogue epilogue;
        ggml_expert_stream *stream, *gate;
        float *sums, *gate_sums;  // pinned, as large as the result
        Box input_box, result_box;
        uint32_t* ended;
    };

    explicit CpuShare(Card& card) : card_(card) {}

    // A route has come, and with it all the rows of this tensor, unless that is null.
    void routed(const ggml_tensor* input, Quantized values);
    // Before the card's kernel. `ids` are the route's.
    void start(const Matmul& matmul, const int32_t* ids);
    // After it, and not during a capture.
    void collect(const Matmul& matmul);
    // If the graph has ended between the two.
    void abandon();

private:
    using RowSet = std::bitset<Exchange::kMostRows>;
    struct Sent {
        const ggml_tensor* tensor = nullptr;
        Box box;
        RowSet rows;
    };
    struct Use {
        int row;
        const twin::Line* input;
    };

    Quantized input_for(const Matmul& matmul, const RowSet& rows);
    void compute(int32_t position, int32_t part, const void* weights, int32_t first_row, int32_t rows) const;

    Card& card_;
    Sent input_, result_;

    // Other threads read these from start() to collect().
    Matmul matmul_ = {};
    const twin::Kernel* kernel_ = nullptr;
    int warps_ = 1;
    std::vector<twin::Line> arranged_;
    std::vector<Use> uses_;
    std::vector<size_t> first_use_;  // by position, and then their end

    Exchange exchange_ = {};
    bool is_running_ = false;
};

}  // namespace moe::cuda
