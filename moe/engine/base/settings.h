// The ONEBIT_MOE_* variables, parsed. docs/reference/variables.md says what each means.
#pragma once

#include <optional>

#include "engine/base/numbers.h"
#include "engine/base/policy_kind.h"
#include "engine/base/text.h"

namespace moe {

struct Budget {
    enum class Unit { Count, Share, Bytes, Auto, ByDevice };  // the last is a plan's
    Unit unit = Unit::Auto;
    double amount = 0;
};

enum class Engine { Auto, Uring, Threads };
enum class OnePassMode { Off, On, Always };
enum class ScheduleMode { Batch, Auto, Always };
enum class SubstitutionRule { Next, Light };

// RAM that a plan sets aside for others, and that holds experts until they claim it.
struct IdleRam {
    uint64_t from_the_start = 0;  // the rest is a context's, which has it all until its first batch
    uint64_t most_in_tier = 0;    // of ram_bytes. Without any, host banks have idle slots instead

    // After the owners have given that much more, or claimed it.
    uint64_t left(int64_t given) const { return uint64_t(std::max<int64_t>(0, int64_t(from_the_start) + given)); }
    uint64_t withheld_from_tier(int64_t given) const { return minus(most_in_tier, left(given)); }
};

struct Settings {
    static constexpr int kAutoPrefetch = -1;
    static constexpr int kMaxPrefetch = 8;
    static constexpr size_t kMaxMirrors = 8;

    std::optional<Budget> slots;  // unset: streaming is off
    uint64_t prompt_store_bytes = 0;
    ScheduleMode schedule = ScheduleMode::Batch;
    std::string schedule_record, schedule_replay;
    std::optional<int> runs;
    std::optional<uint64_t> ram_bytes;
    std::optional<double> cpu_share;  // unset: auto
    bool elastic = false;
    uint64_t reserve_bytes = 0;  // no variable: what the planner has left to the desktop
    IdleRam idle;                // likewise
    std::string machine;
    bool per_layer = false;
    std::string file;
    std::string device;  // lower case
    int reads_in_flight = 16;
    uint32_t chunk_bytes = 256 << 10;
    Engine engine = Engine::Auto;
    int max_batch = 8;
    int prefetch = kAutoPrefetch;
    bool overlap = true;
    OnePassMode one_pass = OnePassMode::On;
    float subst = 0;
    SubstitutionRule subst_rule = SubstitutionRule::Next;
    bool warm = true;
    bool staging = false;
    std::optional<bool> repack;  // unset: auto
    PolicyKind policy = kDefaultPolicy;
    std::vector<std::string> mirrors;
    std::vector<double> pace;  // GB/s: the model's drive, then each mirror's. Empty: as fast as they are
    float recall = 1;          // for benchmarks: the predictor spoils the rest of its guesses
    double drive_rate = 4e9;   // PYMOE_DRIVE_RATE: what `pymoe serve` and `pymoe worker` have measured
    std::string trace;
    bool print_stats = false;
    std::string stats_file;
};

// Gives a variable's value from its full name, or null.
using Variables = std::function<const char*(const std::string& name)>;

// Throws an Error that names the variable and what it takes. Without SLOTS, only those that need none are read.
Settings parse_settings(const Variables& variables);

// "NAME=value" strings, ending in a null pointer. The result keeps its own copy.
Variables variables_from(const char* const* assignments);

std::optional<Budget> parse_budget(std::string_view text);
std::optional<uint64_t> parse_size(std::string_view text);

}  // namespace moe
