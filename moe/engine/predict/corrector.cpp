#include "engine/predict/corrector.h"

#include <algorithm>
#include <bitset>
#include <cmath>
#include <numeric>

#include "engine/base/numbers.h"

#include "engine/base/vectorized.h"

namespace moe {
namespace {

constexpr float kStep = 1.2f;  // stable below 2
constexpr float kFading = 1.f / 64;
constexpr int kRowsAtOnce = 8;

void take_signs(const float* input, float* centre, int width, float rate, uint64_t* key) {
    for (int first = 0; first < width; first += 64) {
        uint64_t bits = 0;
        for (int i = 0; i < std::min(64, width - first); ++i)
            bits |= uint64_t(input[first + i] > centre[first + i]) << i;
        key[first / 64] = bits;
    }
    for (int i = 0; i < width; ++i) centre[i] += rate * (input[i] - centre[i]);
}

int count_differing(const uint64_t* a, const uint64_t* b, int words) {
    int count = 0;
    for (int i = 0; i < words; ++i) count += int(std::bitset<64>(a[i] ^ b[i]).count());
    return count;
}

void add_rows(const int8_t* __restrict rows, const float* __restrict weights, int count, int columns,
              float* __restrict sum) {
    for (int row = 0; row < count; row += kRowsAtOnce) {
        for (int column = 0; column < columns; ++column) {
            float part = 0;
            for (int i = 0; i < kRowsAtOnce; ++i) part += weights[row + i] * rows[(row + i) * columns + column];
            sum[column] += part;
        }
    }
}

}  // namespace

Corrector::Corrector(int width, int experts)
    : width_(width),
      words_((width + 63) / 64),
      experts_(experts),
      centre_(width),
      mean_(experts),
      weights_(kTokens),
      key_(words_),
      keys_(kTokens * words_),
      errors_(kTokens * experts),
      scales_(kTokens) {}

void Corrector::correct(const float* input, float* scores) {
    guess_.assign(scores, scores + experts_);
    vectorized<take_signs>(input, centre_.data(), width_, std::max(kFading, 1.f / ++seen_), key_.data());
    const int kept = int(std::min<int64_t>(learned_, kTokens));
    for (int at = 0; at < kept; ++at) {
        const float likeness =
            1 - vectorized<count_differing>(key_.data(), &keys_[at * words_], words_) * (2.f / width_);
        const float age = float((learned_ - 1 - at) % kTokens + 1) / kTokens;
        weights_[at] = (likeness + likeness * likeness) / 2 * (1 - age) * scales_[at];
    }
    correction_ = mean_;
    vectorized<add_rows>(errors_.data(), weights_.data(), kept, experts_, correction_.data());
    const float trust = power_ > 0 ? std::clamp(agreement_ / power_, 0.f, 1.f) : 0;
    for (int expert = 0; expert < experts_; ++expert) scores[expert] += trust * correction_[expert];
}

void Corrector::learn(const float* scores) {
    std::vector<float>& errors = guess_;
    for (int expert = 0; expert < experts_; ++expert) errors[expert] = scores[expert] - guess_[expert];
    const float shift = std::accumulate(errors.begin(), errors.end(), 0.f) / experts_;  // it changes no ranking
    if (!std::isfinite(std::inner_product(errors.begin(), errors.end(), errors.begin(), 0.f))) return;
    const int at = int(learned_ % kTokens);
    const float rate = std::max(kFading, 1.f / ++learned_);
    float agreement = 0, power = 0, largest = 0;
    for (int expert = 0; expert < experts_; ++expert) {
        const float error = errors[expert] - shift, correction = correction_[expert];
        agreement += error * correction;
        power += correction * correction;
        mean_[expert] += rate * (error - mean_[expert]);
        largest = std::max(largest, std::abs(errors[expert] = error - correction));
    }
    if (learned_ > 2) {
        agreement_ += kFading * (agreement - agreement_);
        power_ += kFading * (power - power_);
    }
    const float factor = largest > 1e-20f ? 127 / largest : 0;
    for (int expert = 0; expert < experts_; ++expert)
        errors_[at * experts_ + expert] = int8_t(errors[expert] * factor + std::copysign(0.5f, errors[expert]));
    scales_[at] = kStep * largest / 127;
    std::copy(key_.begin(), key_.end(), &keys_[at * words_]);
}

}  // namespace moe
