#include <cmath>

#include "engine/predict/predictor.h"
#include "engine/predict/substitution.h"
#include "tests/support.h"

using namespace moe;

namespace {

std::vector<int> ranking(Router from, Router to, const std::vector<float>& input, int top_k = 1) {
    Predictor predictor(2);
    for (const int layer : {0, 1}) {
        predictor.describe_router(layer, [&](const Impatience&) { return layer ? to : from; });
        predictor.load(layer, {});
    }
    std::vector<int> experts;
    for (const Guess& guess : predictor.guess(0, 1, input.data(), int(input.size()), top_k))
        experts.push_back(guess.expert);
    return experts;
}

Router identity_router() {
    Router router;
    router.weights = Matrix({1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1, 0, 0, 0, 0, 1}, 4);
    return router;
}

std::vector<int32_t> choose(SubstitutionRule rule, float ratio, std::vector<float> selection,
                            std::vector<float> probability, std::vector<uint8_t> at_hand, bool logits = false) {
    std::vector<int32_t> ids(2);
    Substitution(rule, ratio).choose({selection.data(), probability.data(), logits}, 6, 2, at_hand.data(), ids.data());
    return ids;
}

}  // namespace

TEST_CASE("a prediction uses the target layer's norm, biases, gating and groups") {
    Router from = identity_router(), to = identity_router();
    CHECK(ranking(from, to, {4, 3, 2, 1}) == std::vector{0, 1});
    from.norm = {8, 1, 1, 1};
    to.norm = {1, 1, 2, 1};
    CHECK(ranking(from, to, {4, 3, 2, 1}) == std::vector{2, 1});
    to = identity_router();
    to.bias = {0, 0, 0, 2.5};
    CHECK(ranking(to, to, {4, 3, 2, 1}) == std::vector{0, 3});
    to = identity_router();
    to.gating = Gating::Sigmoid;
    to.selection_bias = {0, 0, 0.2f, 0};  // outweighs the squashed scores, but not the logits
    CHECK(ranking(to, to, {4, 3, 2, 1}) == std::vector{2, 0});
    to = identity_router();
    to.gating = Gating::Identity;
    to.groups = 2;
    to.groups_used = 1;
    CHECK(ranking(to, to, {4, 0, 3, 2}) == std::vector{2, 3});
}

TEST_CASE("hyper-connection streams go through the target's mixer") {
    Router to = identity_router();
    to.norm.assign(8, 1);
    for (const float open : {1.f, -1.f}) {  // the gate lets one stream through and shuts the other
        const float first = 50 * open, second = -50 * open;
        to.mixer = Router::Mixer{Matrix(std::vector<float>(8, 1), 8),
                                 Matrix({first, first, first, first, second, second, second, second}, 1)};
        to.epsilon = 1e-6f;
        CHECK(ranking(to, to, {4, 3, 0, 0, 0, 0, 30, 40}) == (open > 0 ? std::vector{0, 1} : std::vector{3, 2}));
    }
}

TEST_CASE("the next rule takes the best resident among the next k, if it scores high enough") {
    const std::vector<float> scores = {0.3f, 0.25f, 0.2f, 0.15f, 0.09f, 0.01f};
    CHECK(choose(SubstitutionRule::Next, 0.5f, scores, scores, {1, 0, 1, 1, 0, 0}) == std::vector{0, 2});
    CHECK(choose(SubstitutionRule::Next, 0.5f, scores, scores, {0, 0, 1, 1, 0, 0}) == std::vector{2, 3});
    CHECK(choose(SubstitutionRule::Next, 0.7f, scores, scores, {1, 0, 0, 1, 0, 0}) == std::vector{0, 1});
    CHECK(choose(SubstitutionRule::Next, 0.1f, scores, scores, {1, 0, 0, 0, 1, 0}) ==
          std::vector{0, 1});  // past the next k
    // Ranked with the bias, compared without it, and never outside the chosen groups.
    CHECK(choose(SubstitutionRule::Next, 0.5f, {9, 8, 7, 6, 0, 0}, {0.3f, 0.3f, 0.1f, 0.2f, 0, 0},
                 {1, 0, 1, 1, 0, 0}) == std::vector{0, 3});
    CHECK(choose(SubstitutionRule::Next, 0.1f, {9, 8, -INFINITY, -INFINITY, -INFINITY, -INFINITY}, scores,
                 {1, 0, 1, 1, 1, 1}) == std::vector{0, 1});
    const std::vector<float> logits = {-1, -2, -2.5f, -9, -9, -9};  // exp(-0.5) is 0.61
    CHECK(choose(SubstitutionRule::Next, 0.6f, logits, logits, {1, 0, 1, 0, 0, 0}, true) == std::vector{0, 2});
    CHECK(choose(SubstitutionRule::Next, 0.62f, logits, logits, {1, 0, 1, 0, 0, 0}, true) == std::vector{0, 1});
}

TEST_CASE("the light rule reads an expert that carries weight, however good its substitute") {
    const std::vector<float> even = {0.3f, 0.25f, 0.2f, 0, 0, 0}, uneven = {0.6f, 0.15f, 0.12f, 0, 0, 0};
    CHECK(choose(SubstitutionRule::Light, 0.5f, even, even, {1, 0, 1, 0, 0, 0}) == std::vector{0, 1});
    CHECK(choose(SubstitutionRule::Light, 0.5f, uneven, uneven, {1, 0, 1, 0, 0, 0}) == std::vector{0, 2});
}
