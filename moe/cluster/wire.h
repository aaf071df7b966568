// The bytes between a server and a worker: ggml's RPC protocol, with a few commands of our own.
//
// A command is one byte, a 64-bit size and that many bytes. A reply, where the command has one, is a size and bytes.
// A *description* names a tensor in the worker's memory, in ggml's own form.
#pragma once

#include <cstring>
#include <string>
#include <string_view>

#include "engine/base/numbers.h"

namespace moe::wire {

// ggml's.
constexpr uint8_t kSetTensor = 6;  // a description, a byte, an offset, and the data
constexpr uint8_t kHello = 14;
// Ours.
constexpr uint8_t kForgetGraphs = 29;
constexpr uint8_t kSetRuns = 30;  // as kSetTensor, with Runs for the data
constexpr uint8_t kMessage = 31;  // whether it wants a reply, a description or zeros, and text (protocol.h)
constexpr uint8_t kPing = 32;     // its reply is empty

constexpr uint8_t kWorkerFlag = 1 << 7;  // in the reply to kHello
constexpr uint64_t kBeat = UINT64_MAX;   // in place of a reply's size: the worker is busy, and alive
constexpr uint64_t kLongestText = 16 * MiB;

// Each side gives a sign of life this often, and gives the other up after that long without one.
constexpr uint64_t kBeatNs = kSecond, kPatienceNs = 10 * kSecond;

#pragma pack(push, 1)
struct Head {
    uint8_t command;
    uint64_t size;
};
// After the description.
struct SetAt {
    uint8_t cached;
    uint64_t offset;
};
struct Run {
    uint64_t word;
    uint32_t count;
};
#pragma pack(pop)

// An attention mask is a few runs in each row, and is sent again for every stage. Empty for anything else.
std::string as_runs(std::string_view data);

template <class Plain>
std::string_view bytes_of(const Plain& value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
}

// There must be enough of them.
template <class Plain>
Plain plain_from(std::string_view bytes) {
    Plain value;
    memcpy(&value, bytes.data(), sizeof value);
    return value;
}

}  // namespace moe::wire
