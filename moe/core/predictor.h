// Guesses a later layer's experts by running its router on an earlier layer's input.
// It only ranks reads, so its arithmetic is cheap and need not match the model's.
#pragma once

#include <optional>

#include "core/base.h"

namespace moe {

// Rows of 8-bit weights, each with a scale.
class Matrix {
public:
    Matrix() = default;
    Matrix(const std::vector<float>& values, int columns);

    int rows() const { return int(scales_.size()); }
    int columns() const { return columns_; }
    void multiply(const float* input, std::vector<int16_t>& scratch, std::vector<float>& output) const;

private:
    int columns_ = 0;
    std::vector<int8_t> weights_;
    std::vector<float> scales_;
};

struct Router {
    // Softmax keeps the order of the logits, which is all that matters without a selection bias.
    enum class Gating { Softmax, Sigmoid, SqrtSoftplus, Identity };

    Matrix weights;
    std::vector<float> norm;  // the weights of the RMS norm before it; each list may be empty
    std::vector<float> bias, selection_bias;
    Gating gating = Gating::Softmax;
    int groups = 0, groups_used = 0;

    // With hyper-connections the input is several residual streams, which a low-rank gate mixes.
    struct Mixer {
        Matrix down, up;
        float epsilon = 0;
    };
    std::optional<Mixer> mixer;
};

struct Guess {
    int32_t expert;
    float margin;  // above the cut between chosen and not chosen, in standard deviations of the scores
};

class Predictor {
public:
    // Reading the weights waits until a layer is first predicted.
    using Source = std::function<Router()>;

    explicit Predictor(int layers) : sources_(layers), routers_(layers) {}

    void describe(int layer, Source source) { sources_[layer] = std::move(source); }
    bool knows(int layer) const { return layer < int(sources_.size()) && sources_[layer]; }

    // The best 2 * top_k guesses for layer `to`, best first, from one token's input at layer `from`.
    // Empty if the two layers' inputs are not alike.
    const std::vector<Guess>& guess(int from, int to, const float* input, int width, int top_k);

private:
    const Router& router(int layer);
    void renorm(const Router& from, const Router& to, const float* input);
    void mix(const Router& to, const float* streams);
    void score(const Router& to);
    void mask_groups(const Router& to);

    std::vector<Source> sources_;
    std::vector<std::optional<Router>> routers_;
    std::vector<float> input_, normed_, low_, gate_, scores_, group_scores_;
    std::vector<int16_t> scratch_;
    std::vector<Guess> guesses_;
};

}  // namespace moe
