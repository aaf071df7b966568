// Holes that a download has left, and those that a filesystem makes of a model's own zeros.
#include "engine/io/unfinished.h"

#include "tests/support.h"
#include "tests/virtual_machine.h"

using namespace moe;
using namespace moe::test;

namespace {

constexpr uint64_t kHeader = 5024, kRow = 1152, kRows = 400, kMatrix = kRow * kRows, kNorm = 2048;
constexpr uint64_t kLayer = kMatrix + kNorm, kSize = kHeader + 4 * kLayer;

std::string verdict_with_zeros(uint64_t start, uint64_t end) {
    VirtualMachine machine;
    machine.replace("/model/a.gguf", std::string(kSize, 'w').replace(start, end - start, end - start, 0));
    std::vector<TensorEntry> tensors;
    for (uint64_t at = kHeader; at < kSize; at += kLayer) {
        tensors.push_back({"attn_norm.weight", 0, {kNorm / 4, 1, 1}, kNorm, 0, at});
        tensors.push_back({"ffn_up_exps.weight", 12, {2048, kRows / 4, 4}, kMatrix, 0, at + kNorm});
    }
    return error_of([&] { require_finished(machine, {machine.open("/model/a.gguf")}, tensors); });
}

}  // namespace

TEST_CASE("a download that lacks a piece or its end is incomplete") {
    std::minstd_rand random(1);
    for (int round = 0; round < rounds(20); ++round) {
        const uint64_t start = kHeader + random() % (kSize - 200 * KiB);
        const uint64_t end = round % 2 ? kSize : start + 128 * KiB;
        CHECK(contains(verdict_with_zeros(start, end), "a.gguf is incomplete"));
    }
    CHECK(contains(verdict_with_zeros(kHeader + kLayer, kHeader + 2 * kLayer), "is incomplete"));
}

TEST_CASE("rows of zeros are part of a whole model") {
    const uint64_t matrix = kHeader + kLayer + kNorm;
    CHECK(verdict_with_zeros(0, 0) == "");
    CHECK(verdict_with_zeros(matrix + 7 * kRow, matrix + 300 * kRow) == "");
    CHECK(verdict_with_zeros(matrix, matrix + kMatrix) == "");
    CHECK(verdict_with_zeros(kSize - 200 * kRow, kSize) == "");
}
