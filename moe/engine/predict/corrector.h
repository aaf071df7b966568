// Learns how a router's scores differ from a guess that was made some layers before. It adds the errors of recent
// tokens, each by how alike the signs of its input were: kernel LMS. It is trusted as far as that has helped lately.
#pragma once

#include <cstdint>
#include <vector>

namespace moe {

class Corrector {
public:
    static constexpr int kTokens = 256;

    Corrector(int width, int experts);
    static uint64_t bytes(int width, int experts) { return uint64_t(kTokens) * (width / 8 + experts); }

    // The input must be finite.
    void correct(const float* input, float* scores);
    // At most once after that, with the same token's true scores.
    void learn(const float* scores);

private:
    const int width_, words_, experts_;
    int64_t seen_ = 0, learned_ = 0;
    float agreement_ = 0, power_ = 0;
    std::vector<float> centre_, mean_, guess_, correction_, weights_;
    std::vector<uint64_t> key_;
    // A ring of tokens.
    std::vector<uint64_t> keys_;
    std::vector<int8_t> errors_;
    std::vector<float> scales_;
};

}  // namespace moe
