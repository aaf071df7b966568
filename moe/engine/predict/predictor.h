// Guesses a later layer's experts by running its router on an earlier layer's input.
// It only ranks reads, so its arithmetic is cheap and need not match the model's.
#pragma once

#include <deque>
#include <optional>

#include "engine/io/reader.h"
#include "engine/predict/corrector.h"
#include "engine/predict/router_names.h"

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

// One without weights only says what its layer's input is.
struct Router {
    Matrix weights;
    std::vector<float> norm;  // the weights of the RMS norm before it; each list may be empty
    std::vector<float> bias, selection_bias;
    Gating gating = Gating::Softmax;
    int groups = 0, groups_used = 0;
    float epsilon = 0;
    bool unnormed = false;      // its layer hands over the residual, before that norm
    bool normed_twice = false;  // the second time without weights

    // With hyper-connections the input is several residual streams, which a low-rank gate mixes.
    struct Mixer {
        Matrix down, up;
    };
    std::optional<Mixer> mixer;
};

struct Guess {
    int32_t expert;
    float margin;  // above the cut between chosen and not chosen, in standard deviations of the scores
};

// The experts of each token, for a layer that routes by token id.
struct RouteTable {
    int top_k = 0;
    std::vector<int32_t> experts;  // [token][top_k], all in range
};

// One thread loads and guesses. Others may describe a layer, once, and ask the rest.
class Predictor {
public:
    // Reading the weights waits until they are first needed. It may throw.
    template <class Weights>
    using Source = std::function<Weights(const Impatience&)>;

    static constexpr int kCorrectedDepths = 2;

    // With `recall` below 1 it spoils its guesses, so that those on a replaying model are like a real model's.
    explicit Predictor(int layers, float recall = 1)
        : routers_(layers), tables_(layers), pupils_(layers * kCorrectedDepths), recall_(recall) {}
    // What it comes to hold for such a layer.
    static uint64_t bytes_for(int width, int experts) {
        return uint64_t(width) * experts + kCorrectedDepths * Corrector::bytes(width, experts);
    }

    void describe_router(int layer, Source<Router> source) { routers_[layer].describe(std::move(source)); }
    void describe_table(int layer, Source<RouteTable> source) { tables_[layer].describe(std::move(source)); }
    bool knows(int layer) const { return routers_[layer].described; }

    void load(int layer, const Impatience& impatient) { routers_[layer].load(impatient); }
    void load_tables(const Impatience& impatient);

    // The best 2 * top_k guesses for layer `to`, best first, from one token's input at layer `from`. Load both first.
    // Empty if the two layers' inputs are not alike.
    // Unless `token` is 0, it names the token for learn().
    const std::vector<Guess>& guess(int from, int to, const float* input, int width, int top_k, uint64_t token = 0);
    // From a layer's own input, how the guesses for it were wrong.
    void learn(int layer, const float* input, int width, uint64_t token);
    // False unless the layer has a table, and it is loaded.
    bool look_up(int layer, const int32_t* tokens, int count, std::vector<int32_t>& experts) const;

private:
    template <class Weights>
    struct Lazy {
        Source<Weights> source;
        Weights weights;
        std::atomic<bool> described{false}, loaded{false};

        void describe(Source<Weights> given) {
            source = std::move(given);
            described = true;
        }
        void load(const Impatience& impatient) {
            if (loaded || !described) return;
            weights = source(impatient);
            loaded = true;
        }
    };

    struct Pupil {
        std::optional<Corrector> corrector;
        uint64_t token = 0;  // of the guess that it has corrected
    };

    void take_input(int from, int to, const float* input);
    void correct(int from, int to, uint64_t token);
    bool rank(const Router& to, int top_k);
    void spoil(int from, int to, int top_k);
    void renorm(const Router& from, const Router& to, const float* input);
    void mix(const Router& to, const float* streams);
    void gate(const Router& to);
    void mask_groups(const Router& to);

    std::deque<Lazy<Router>> routers_;
    std::deque<Lazy<RouteTable>> tables_;
    std::vector<Pupil> pupils_;  // by target and depth
    const float recall_;
    std::vector<float> input_, normed_, low_, gate_, scores_, group_scores_;
    std::vector<int16_t> scratch_;
    std::vector<Guess> guesses_, unrelated_;
};

}  // namespace moe
