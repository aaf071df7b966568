#include "engine/predict/predictor.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <random>

#include "engine/base/vectorized.h"

namespace moe {
namespace {

constexpr double kMissesWithDepth = 0.4;  // an exponent: Granite misses 1.3 times as many from two layers before

// Returns the scale, which is 0 if any value is not finite. Magnitudes order as their bits do, and
// comparing those lets the loop be vectorized.
template <class Integer>
float quantize(const float* values, int count, float top, Integer* into) {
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

void dot_rows(const int8_t* rows, const int16_t* input, int count, int columns, float* output) {
    for (int row = 0; row < count; ++row, rows += columns) {
        int32_t sum = 0;
        for (int i = 0; i < columns; ++i) sum += int16_t(rows[i]) * input[i];
        output[row] = float(sum);
    }
}

int input_width(const Router& router) {
    return router.mixer ? router.mixer->down.columns() : router.weights.columns();
}

void normalize(std::vector<float>& values, float epsilon) {
    const float power = std::inner_product(values.begin(), values.end(), values.begin(), 0.f) / values.size();
    const float scale = 1 / std::sqrt(power + epsilon);
    for (float& value : values) value *= scale;
}

float sigmoid(float x) {
    return 1 / (1 + std::exp(-x));
}

}  // namespace

Matrix::Matrix(const std::vector<float>& values, int columns) : columns_(columns), weights_(values.size()) {
    for (size_t at = 0; at < values.size(); at += columns)
        scales_.push_back(vectorized<quantize<int8_t>>(&values[at], columns, 127.f, &weights_[at]));
}

void Matrix::multiply(const float* input, std::vector<int16_t>& scratch, std::vector<float>& output) const {
    scratch.resize(columns_);
    output.resize(rows());
    const float scale =
        vectorized<quantize<int16_t>>(input, columns_, std::min(32000, INT32_MAX / 128 / columns_), scratch.data());
    vectorized<dot_rows>(weights_.data(), scratch.data(), rows(), columns_, output.data());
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

const std::vector<Guess>& Predictor::guess(int from, int to, const float* input, int width, int top_k, uint64_t token) {
    guesses_.clear();
    const Router& target = routers_[to].weights;
    if (width != input_width(target) || top_k >= target.weights.rows()) return guesses_;
    take_input(from, to, input);
    if (token) correct(from, to, token);
    if (rank(target, top_k) && recall_ < 1) spoil(from, to, top_k);
    return guesses_;
}

void Predictor::take_input(int from, int to, const float* input) {
    const Router& target = routers_[to].weights;
    target.mixer ? mix(target, input) : renorm(routers_[from].weights, target, input);
    target.weights.multiply(input_.data(), scratch_, scores_);
}

void Predictor::correct(int from, int to, uint64_t token) {
    if (to - from > kCorrectedDepths || !std::isfinite(std::accumulate(input_.begin(), input_.end(), 0.f))) return;
    Pupil& pupil = pupils_[to * kCorrectedDepths + to - from - 1];
    if (!pupil.corrector) pupil.corrector.emplace(int(input_.size()), int(scores_.size()));
    pupil.corrector->correct(input_.data(), scores_.data());
    pupil.token = token;
}

void Predictor::learn(int layer, const float* input, int width, uint64_t token) {
    bool scored = false;
    for (Pupil* pupil = &pupils_[layer * kCorrectedDepths]; pupil != pupils_.data() + (layer + 1) * kCorrectedDepths;
         ++pupil) {
        if (!token || std::exchange(pupil->token, 0) != token || width != input_width(routers_[layer].weights))
            continue;
        if (!std::exchange(scored, true)) take_input(layer, layer, input);
        pupil->corrector->learn(scores_.data());
    }
}

// False if the scores are not finite.
bool Predictor::rank(const Router& to, int top_k) {
    const int experts = to.weights.rows();
    gate(to);
    const float mean = std::accumulate(scores_.begin(), scores_.end(), 0.f) / experts;
    float variance = 1e-20f;
    for (float value : scores_) variance += (value - mean) * (value - mean) / experts;
    if (!std::isfinite(variance)) return false;
    if (to.groups > 1) mask_groups(to);

    for (int expert = 0; expert < experts; ++expert) guesses_.push_back({expert, scores_[expert]});
    const int kept = std::min(experts, 2 * top_k);
    std::partial_sort(guesses_.begin(), guesses_.begin() + kept, guesses_.end(),
                      [](Guess a, Guess b) { return a.margin > b.margin; });
    guesses_.resize(kept);
    const float cut = (guesses_[top_k - 1].margin + guesses_[top_k].margin) / 2;
    for (Guess& each : guesses_) each.margin = (each.margin - cut) / std::sqrt(variance);
    return true;
}

// A replaying model's input is its step, one-hot. Wrong guesses come from a step far away, and look as sure as the
// rest. What one layer misses, those before it miss too.
void Predictor::spoil(int from, int to, int top_k) {
    const Router& target = routers_[to].weights;
    const uint64_t step = std::max_element(input_.begin(), input_.end()) - input_.begin();
    std::rotate(input_.begin(), input_.begin() + input_.size() / 2, input_.end());
    target.weights.multiply(input_.data(), scratch_, scores_);
    std::swap(guesses_, unrelated_);
    guesses_.clear();
    rank(target, top_k);
    std::swap(guesses_, unrelated_);
    const auto is_true = [&](const Guess& other) {
        return std::any_of(guesses_.begin(), guesses_.begin() + top_k,
                           [&](Guess g) { return g.expert == other.expert; });
    };
    unrelated_.erase(std::remove_if(unrelated_.begin(), unrelated_.end(), is_true), unrelated_.end());
    std::minstd_rand random(uint32_t((step * routers_.size() + to + 1) * 0x9E3779B97F4A7C15 >> 33));
    const double missed = (1 - recall_) * std::pow(to - from, kMissesWithDepth);
    auto wrong = unrelated_.begin();
    for (int i = 0; i < top_k && wrong != unrelated_.end(); ++i) {
        if (random() < missed * random.max()) guesses_[i].expert = wrong++->expert;
    }
    guesses_.resize(top_k);
}

// An input that has been through the earlier layer's norm has its weights swapped for the target's.
void Predictor::renorm(const Router& from, const Router& to, const float* input) {
    input_.assign(input, input + to.weights.columns());
    const bool has_norm = to.norm.size() == input_.size();
    if (from.unnormed && has_norm) {
        normalize(input_, to.epsilon);
        for (size_t i = 0; i < input_.size(); ++i) input_[i] *= to.norm[i];
    } else if (has_norm && from.norm.size() == input_.size()) {
        for (size_t i = 0; i < input_.size(); ++i)  // a division that survives 0
            input_[i] *= to.norm[i] * from.norm[i] / (from.norm[i] * from.norm[i] + 1e-20f);
    }
    if (to.normed_twice) normalize(input_, to.epsilon);
}

void Predictor::mix(const Router& to, const float* streams) {
    const int width = to.weights.columns(), count = to.mixer->down.columns() / width;
    normed_.resize(count * width);
    for (int first = 0; first < count * width; first += width) {
        const float power = std::inner_product(streams + first, streams + first + width, streams + first, 0.f) / width;
        const float scale = 1 / std::sqrt(power + to.epsilon);
        for (int i = first; i < first + width; ++i) normed_[i] = streams[i] * scale * to.norm[i];
    }
    to.mixer->down.multiply(normed_.data(), scratch_, low_);
    for (float& value : low_) value = value / count * sigmoid(value / count);
    to.mixer->up.multiply(low_.data(), scratch_, gate_);
    input_.assign(width, 0);
    for (int i = 0; i < count * width; ++i) input_[i % width] += normed_[i] * sigmoid(gate_[i]) / count;
}

void Predictor::gate(const Router& to) {
    for (size_t i = 0; i < to.bias.size(); ++i) scores_[i] += to.bias[i];
    if (to.selection_bias.empty() && to.groups <= 1) return;

    const float top = *std::max_element(scores_.begin(), scores_.end());
    float sum = 0;
    for (float& value : scores_) {
        if (to.gating == Gating::Softmax) sum += value = std::exp(value - top);
        if (to.gating == Gating::Sigmoid) value = sigmoid(value);
        if (to.gating == Gating::SqrtSoftplus) value = std::sqrt(value > 20 ? value : std::log1p(std::exp(value)));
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
