#include "backends/cuda/cpu_share.h"

#include <algorithm>
#include <utility>

namespace moe::cuda {
namespace {

constexpr size_t kAlignment = 256;

size_t values_in(const Rows& rows) {
    return size_t(rows.width) * rows.count();
}

}  // namespace

Rows rows_of(const ggml_tensor* tensor) {
    return {static_cast<float*>(tensor->data),
            uint32_t(tensor->ne[0]),
            uint32_t(tensor->ne[1]),
            uint32_t(tensor->ne[2]),
            uint32_t(tensor->nb[1] / sizeof(float)),
            uint32_t(tensor->nb[2] / sizeof(float))};
}

size_t CpuShare::Box::bytes_for(const Rows& rows) {
    return kAlignment + GGML_PAD(values_in(rows), kAlignment) + values_in(rows) / twin::kInputBlock * sizeof(uint32_t);
}

CpuShare::Box::Box(char* memory, const Rows& rows)
    : arrived(reinterpret_cast<std::atomic<uint32_t>*>(memory)),
      values{reinterpret_cast<int8_t*>(memory + kAlignment),
             reinterpret_cast<uint16_t*>(memory + kAlignment + GGML_PAD(values_in(rows), kAlignment))} {}

void CpuShare::routed(const ggml_tensor* input, Quantized values) {
    input_ = {input, {}, ~RowSet()};
    input_.box.values = values;
    result_ = {};
}

Quantized CpuShare::input_for(const Matmul& matmul, const RowSet& rows) {
    const auto has = [&](const Sent& sent) { return sent.tensor == matmul.input_tensor && (rows & ~sent.rows).none(); };
    if (!has(input_) && !has(result_)) {
        input_ = {matmul.input_tensor, matmul.input_box, rows};
        Exchange exchange = {matmul.input,       nullptr,      nullptr, {}, input_.box.values,
                             input_.box.arrived, matmul.ended, 0,       {}};
        for (uint16_t row = 0; row < matmul.input.count(); ++row) {
            if (rows[row]) exchange.listed[exchange.count++] = {row, 0};
        }
        *exchange.arrived = 0;
        card_.exchange(exchange);
    }
    const Box& box = (has(input_) ? input_ : result_).box;
    if (box.arrived) card_.wait_for(*box.arrived);
    return box.values;
}

void CpuShare::start(const Matmul& matmul, const int32_t* ids) {
    ggml_expert_stream* const stream = matmul.stream;
    const auto [first, last] = std::minmax(stream->part, (matmul.gate ? matmul.gate : stream)->part);
    int32_t count = 0;
    const int32_t* const experts = stream->call->cpu_share(stream, first, last + 1, &count);
    exchange_.count = 0;
    if (count == 0) return;

    matmul_ = matmul;
    kernel_ = twin::kernel_for(matmul.type);
    warps_ = matmul.result.tokens == 1 ? stream->twin_order : 1;
    const Rows &input = matmul.input, &result = matmul.result;
    const size_t lines = kernel_->lines(input.width);
    arranged_.resize(std::max(arranged_.size(), lines * input.count()));
    uses_.clear();
    first_use_.assign(1, 0);
    RowSet needed;
    for (int32_t position = 0; position < count; ++position) {
        for (uint16_t row = 0; row < result.count(); ++row) {
            if (ids[row] != experts[position]) continue;
            const size_t input_row =
                row / result.per_token * input.per_token + row % result.per_token % input.per_token;
            needed.set(input_row);
            uses_.push_back({row, &arranged_[input_row * lines]});
            exchange_.listed[exchange_.count++] = {row, uint16_t(ids[row])};
        }
        first_use_.push_back(uses_.size());
    }
    const Quantized values = input_for(matmul, needed);
    for (size_t row = 0; row < input.count(); ++row) {
        if (!needed[row]) continue;
        const size_t at = row * input.width;
        kernel_->arrange({values.quants + at, values.halves + 2 * at / twin::kInputBlock}, input.width,
                         &arranged_[row * lines]);
    }
    is_running_ = true;
    stream->call->start_cpu_share(
        stream, [](void* self, auto... tile) { static_cast<const CpuShare*>(self)->compute(tile...); }, this);
}

void CpuShare::compute(int32_t position, int32_t part, const void* weights, int32_t first_row, int32_t rows) const {
    float* const sums = (part == matmul_.stream->part ? matmul_.sums : matmul_.gate_sums) + first_row;
    for (size_t i = first_use_[position]; i < first_use_[position + 1]; ++i) {
        kernel_->multiply(static_cast<const uint8_t*>(weights), matmul_.input.width, rows, uses_[i].input, warps_,
                          sums + size_t(uses_[i].row) * matmul_.result.width);
    }
}

// After a failure the rows stay those of the zeros.
void CpuShare::collect(const Matmul& matmul) {
    is_running_ = false;
    if (!matmul.stream->call->finish_cpu_share(matmul.stream) || exchange_.count == 0) return;
    exchange_.rows = matmul.result;
    exchange_.sums = matmul.sums;
    exchange_.gate_sums = matmul.gate_sums;
    exchange_.epilogue = matmul.epilogue;
    exchange_.quantized = matmul.result_box.values;
    exchange_.arrived = matmul.result_box.arrived;
    exchange_.ended = matmul.ended;
    if (exchange_.arrived) {
        *exchange_.arrived = 0;
        result_ = {matmul.result_tensor, matmul.result_box, {}};
        for (const Use& use : uses_) result_.rows.set(use.row);
    }
    card_.exchange(exchange_);
}

void CpuShare::abandon() {
    if (std::exchange(is_running_, false)) matmul_.stream->call->finish_cpu_share(matmul_.stream);
}

}  // namespace moe::cuda
