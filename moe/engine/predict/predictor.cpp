#include "engine/predict/predictor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace moe {
namespace {

// Returns the scale, which is 0 if any value is not finite. Magnitudes order as their bits do, and
// comparing those lets the loop be vectorized.
template <class Integer>
MOE_VECTORIZED float quantize(const float* values, int count, float top, Integer* into) {
    int32_t largest_bits = 0;
    for (int i = 0; i < count; ++i) {
        int32_t bits;
        memcpy(&bits, values + i, sizeof bits);
        largest_bits = std::max(largest_bits, bits & INT32_MAX);
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    if (!std::isfinite(largest) || largest < 1e-20f) return 0;
    const float factor = top / largest;
    for (int i = 0; i < count; ++i) into[i] = Integer(values[i] * factor + std::copysign(0.5f, values[i]));
    return largest / top;
}

MOE_VECTORIZED void dot_rows(const int8_t* rows, const int16_t* input, int count, int columns, float* output) {
    for (int row = 0; row < count; ++row, rows += columns) {
        int32_t sum = 0;
        for (int i = 0; i < columns; ++i) sum += int16_t(rows[i]) * input[i];
        output[row] = float(sum);
    }
}

float sigmoid(float x) {
    return 1 / (1 + std::exp(-x));
}

}  // namespace

Matrix::Matrix(const std::vector<float>& values, int columns) : columns_(columns), weights_(values.size()) {
    for (size_t at = 0; at < values.size(); at += columns)
        scales_.push_back(quantize(&values[at], columns, 127, &weights_[at]));
}

void Matrix::multiply(const float* input, std::vector<int16_t>& scratch, std::vector<float>& output) const {
    scratch.resize(columns_);
    output.resize(rows());
    const float scale = quantize(input, columns_, std::min(32000, INT32_MAX / 128 / columns_), scratch.data());
    dot_rows(weights_.data(), scratch.data(), rows(), columns_, output.data());
    for (int row = 0; row < rows(); ++row) output[row] *= scale * scales_[row];
}

void Predictor::load_tables(const Impatience& impatient) {
    for (auto& table : tables_) table.load(impatient);
}

bool Predictor::look_up(int layer, const int32_t* tokens, int count, std::vector<int32_t>& experts) const {
    if (!tables_[layer].loaded) return false;
    const RouteTable& table = tables_[layer].weights;
    experts.clear();
    for (const int32_t* token = tokens; token != tokens + count; ++token) {
        const size_t first = size_t(uint32_t(*token)) * table.top_k;
        if (first < table.experts.size())
            experts.insert(experts.end(), table.experts.begin() + first, table.experts.begin() + first + table.top_k);
    }
    return true;
}

const std::vector<Guess>& Predictor::guess(int from, int to, const float* input, int width, int top_k) {
    guesses_.clear();
    const Router& target = routers_[to].weights;
    const int experts = target.weights.rows();
    if (width != (target.mixer ? target.mixer->down.columns() : target.weights.columns()) || top_k >= experts)
        return guesses_;
    target.mixer ? mix(target, input) : renorm(routers_[from].weights, target, input);
    score(target);

    const float mean = std::accumulate(scores_.begin(), scores_.end(), 0.f) / experts;
    float variance = 1e-20f;
    for (float value : scores_) variance += (value - mean) * (value - mean) / experts;
    if (!std::isfinite(variance)) return guesses_;
    if (target.groups > 1) mask_groups(target);

    for (int expert = 0; expert < experts; ++expert) guesses_.push_back({expert, scores_[expert]});
    const int kept = std::min(experts, 2 * top_k);
    std::partial_sort(guesses_.begin(), guesses_.begin() + kept, guesses_.end(),
                      [](Guess a, Guess b) { return a.margin > b.margin; });
    guesses_.resize(kept);
    const float cut = (guesses_[top_k - 1].margin + guesses_[top_k].margin) / 2;
    for (Guess& each : guesses_) each.margin = (each.margin - cut) / std::sqrt(variance);
    return guesses_;
}

// The input has been through the earlier layer's norm: swap its weights for the target's.
void Predictor::renorm(const Router& from, const Router& to, const float* input) {
    input_.assign(input, input + to.weights.columns());
    if (from.norm.size() != input_.size() || to.norm.size() != input_.size()) return;
    for (size_t i = 0; i < input_.size(); ++i) {
        input_[i] *= to.norm[i] * from.norm[i] / (from.norm[i] * from.norm[i] + 1e-20f);  // a division that survives 0
    }
}

void Predictor::mix(const Router& to, const float* streams) {
    const int width = to.weights.columns(), count = to.mixer->down.columns() / width;
    normed_.resize(count * width);
    for (int first = 0; first < count * width; first += width) {
        const float power = std::inner_product(streams + first, streams + first + width, streams + first, 0.f) / width;
        const float scale = 1 / std::sqrt(power + to.mixer->epsilon);
        for (int i = first; i < first + width; ++i) normed_[i] = streams[i] * scale * to.norm[i];
    }
    to.mixer->down.multiply(normed_.data(), scratch_, low_);
    for (float& value : low_) value = value / count * sigmoid(value / count);
    to.mixer->up.multiply(low_.data(), scratch_, gate_);
    input_.assign(width, 0);
    for (int i = 0; i < count * width; ++i) input_[i % width] += normed_[i] * sigmoid(gate_[i]) / count;
}

void Predictor::score(const Router& to) {
    to.weights.multiply(input_.data(), scratch_, scores_);
    for (size_t i = 0; i < to.bias.size(); ++i) scores_[i] += to.bias[i];
    if (to.selection_bias.empty() && to.groups <= 1) return;

    const float top = *std::max_element(scores_.begin(), scores_.end());
    float sum = 0;
    for (float& value : scores_) {
        if (to.gating == Router::Gating::Softmax) sum += value = std::exp(value - top);
        if (to.gating == Router::Gating::Sigmoid) value = sigmoid(value);
        if (to.gating == Router::Gating::SqrtSoftplus)
            value = std::sqrt(value > 20 ? value : std::log1p(std::exp(value)));
    }
    for (float& value : scores_) value /= sum > 0 ? sum : 1;
    for (size_t i = 0; i < to.selection_bias.size(); ++i) scores_[i] += to.selection_bias[i];
}

// A group scores the sum of its best two. Experts outside the best groups sink below all others.
void Predictor::mask_groups(const Router& to) {
    const int size = int(scores_.size()) / to.groups;
    group_scores_.clear();
    for (int group = 0; group < to.groups; ++group) {
        float best[2] = {};
        std::partial_sort_copy(&scores_[group * size], &scores_[group * size] + size, best, best + 2, std::greater<>());
        group_scores_.push_back(best[0] + best[1]);
    }
    const auto [low, high] = std::minmax_element(scores_.begin(), scores_.end());
    const float range = *high - *low;
    for (int group = 0; group < to.groups; ++group) {
        const auto better = std::count_if(group_scores_.begin(), group_scores_.end(),
                                          [&](float s) { return s > group_scores_[group]; });
        for (int i = 0; i < size && better >= to.groups_used; ++i) scores_[group * size + i] -= range;
    }
}

}  // namespace moe
