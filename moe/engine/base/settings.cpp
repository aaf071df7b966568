#include "engine/base/settings.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "engine/base/conventions.h"

namespace moe {
namespace {

constexpr double kLargest = 1ull << 53;

// Takes a plain decimal number off the front of the text.
std::optional<double> take_number(std::string_view& text) {
    double value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value, std::chars_format::fixed);
    if (error != std::errc() || !(value >= 0 && value <= kLargest)) return {};
    text = trim(text.substr(end - text.data()));
    return value;
}

std::optional<double> parse_number(std::string_view text, double low, double high) {
    const auto value = take_number(text);
    return value && text.empty() && *value >= low && *value <= high ? value : std::nullopt;
}

std::optional<int> parse_integer(std::string_view text, int low, int high) {
    const auto value = parse_number(text, low, high);
    return value && *value == std::floor(*value) ? std::optional<int>(int(*value)) : std::nullopt;
}

template <class Value>
auto one_of(std::map<std::string, Value> names) {
    return [names](const std::string& text) {
        const auto found = names.find(text);
        return found == names.end() ? std::nullopt : std::optional<Value>(found->second);
    };
}

auto integer(int low, int high) {
    return [=](const std::string& text) { return parse_integer(text, low, high); };
}

class Parser {
public:
    explicit Parser(const Variables& variables) : variables_(variables) {}

    std::string path(const char* name) const {
        const char* value = variables_(std::string("ONEBIT_MOE_") + name);
        return value && !trim(value).empty() ? value : "";
    }

    std::string word(const char* name) const { return lower(trim(path(name))); }

    template <class Field, class Parse>
    void read(const char* name, Field& field, Parse parse, const std::string& expected) const {
        if (word(name).empty()) return;
        const auto value = parse(word(name));
        if (!value) {
            throw Error(
                format("ONEBIT_MOE_%s='%.80s' is not valid: use %s", name, path(name).c_str(), expected.c_str()));
        }
        field = *value;
    }

private:
    const Variables& variables_;
};

std::optional<int> parse_prefetch(const std::string& text) {
    return text == "auto" ? Settings::kAutoPrefetch : parse_integer(text, 0, Settings::kMaxPrefetch);
}

std::optional<PolicyKind> parse_policy(const std::string& text) {
    const PolicyKind* kind = find_policy(text);
    return kind && !kind->needs_future() ? std::optional(*kind) : std::nullopt;
}

std::optional<std::vector<double>> parse_rates(const std::string& text) {
    std::vector<double> rates;
    for (std::string_view field : split(text, ',')) {
        const auto rate = parse_number(trim(field), 0.001, 1000);
        if (!rate) return {};
        rates.push_back(*rate);
    }
    return rates;
}

std::string live_policy_names() {
    std::string names;
    for (const PolicyKind& kind : kPolicyKinds) {
        if (!kind.needs_future()) names += (names.empty() ? "one of " : ", ") + std::string(kind.name);
    }
    return names;
}

}  // namespace

std::optional<uint64_t> parse_size(std::string_view raw) {
    const std::string lowered = lower(trim(raw));
    std::string_view unit = lowered;
    const auto value = take_number(unit);
    if (!value || unit.empty()) return value == 0.0 ? std::optional<uint64_t>(0) : std::nullopt;
    const size_t power = std::string_view("bkmgt").find(unit[0]);
    const std::string_view rest = unit.substr(1);
    if (power == unit.npos || !(rest.empty() || (power > 0 && (rest == "b" || rest == "ib")))) return {};
    const double bytes = std::ldexp(*value, 10 * int(power));
    return bytes <= kLargest ? std::optional<uint64_t>(uint64_t(bytes)) : std::nullopt;
}

std::optional<Budget> parse_budget(std::string_view text) {
    text = trim(text);
    if (lower(text) == "auto") return Budget{};
    std::string_view unit = text;
    const auto value = take_number(unit);
    if (!value) return {};
    if (unit.empty() && *value == std::floor(*value)) return Budget{Budget::Unit::Count, *value};
    if (unit == "%") return Budget{Budget::Unit::Share, *value / 100};
    if (const auto bytes = parse_size(text)) return Budget{Budget::Unit::Bytes, double(*bytes)};
    return {};
}

Variables variables_from(const char* const* assignments) {
    std::map<std::string, std::string> values;
    for (; assignments && *assignments; ++assignments) {
        const std::string_view text = *assignments;
        const size_t equals = text.find('=');
        if (equals != text.npos) values[std::string(text.substr(0, equals))] = text.substr(equals + 1);
    }
    return [values](const std::string& name) {
        const auto found = values.find(name);
        return found == values.end() ? nullptr : found->second.c_str();
    };
}

Settings parse_settings(const Variables& variables) {
    const Parser parser(variables);
    Settings s;
    parser.read("SLOTS", s.slots, parse_budget, "a count (1536), a share (25%), a size (24G) or auto");
    parser.read("PROMPT_STORE", s.prompt_store_bytes, parse_size, "a size with a unit (32G), or 0");
    parser.read("RUNS", s.runs, integer(1, 512), "a number of runs from 1 to 512");
    if (s.slots) s.schedule = ScheduleMode::Auto;
    parser.read("SCHEDULE", s.schedule,
                one_of<ScheduleMode>(
                    {{"auto", ScheduleMode::Auto}, {"batch", ScheduleMode::Batch}, {"always", ScheduleMode::Always}}),
                "auto, batch or always");
    s.schedule_record = parser.path("SCHEDULE_RECORD");
    s.schedule_replay = parser.path("SCHEDULE_REPLAY");
    if (!s.slots) return s;

    const std::map<std::string, bool> switches = {{"0", false},  {"1", true},      {"off", false}, {"on", true},
                                                  {"no", false}, {"false", false}, {"yes", true},  {"true", true}};
    auto staging = switches;
    staging["auto"] = false;
    std::map<std::string, OnePassMode> passes = {{"always", OnePassMode::Always}};
    for (const auto& [word, on] : switches) passes[word] = on ? OnePassMode::On : OnePassMode::Off;
    uint32_t chunk_kb = s.chunk_bytes >> 10;

    parser.read("RAM", s.ram_bytes, parse_size, "a size with a unit (16G), or 0");
    s.elastic = s.slots->unit == Budget::Unit::Auto;
    parser.read("ELASTIC", s.elastic, one_of(switches), "0 or 1");
    parser.read("PER_LAYER", s.per_layer, one_of(switches), "0 or 1");
    parser.read("IO", s.reads_in_flight, integer(1, 1024), "a number of reads from 1 to 1024");
    parser.read("CHUNK_KB", chunk_kb, integer(0, 1 << 20), "KiB per read, up to 1048576, or 0 for whole parts");
    parser.read("ENGINE", s.engine,
                one_of<Engine>({{"auto", Engine::Auto}, {"uring", Engine::Uring}, {"threads", Engine::Threads}}),
                "auto, uring or threads");
    parser.read("MAX_BATCH", s.max_batch, integer(0, 1 << 20), "a number of tokens, up to 1048576");
    parser.read("PREFETCH", s.prefetch, parse_prefetch, format("auto, or 0 to %d layers", Settings::kMaxPrefetch));
    parser.read("OVERLAP", s.overlap, one_of(switches), "0 or 1");
    parser.read(
        "SUBST", s.subst, [](const std::string& text) { return parse_number(text, 0, 1); }, "a ratio from 0 to 1");
    parser.read("SUBST_RULE", s.subst_rule,
                one_of<SubstitutionRule>({{"next", SubstitutionRule::Next}, {"light", SubstitutionRule::Light}}),
                "next or light");
    if (parser.word("CPU_SHARE") != "auto") {
        parser.read(
            "CPU_SHARE", s.cpu_share, [](const std::string& text) { return parse_number(text, 0, 1); },
            "auto, or a share from 0 to 1");
    }
    parser.read("ONE_PASS", s.one_pass, one_of(passes), "0, 1 or always");
    parser.read("WARM", s.warm, one_of(switches), "0 or 1");
    parser.read("STAGING", s.staging, one_of(staging), "auto or 1");
    if (parser.word("REPACK") != "auto") parser.read("REPACK", s.repack, one_of(switches), "auto, 0 or 1");
    parser.read("POLICY", s.policy, parse_policy, live_policy_names());
    parser.read("PACE", s.pace, parse_rates, "GB/s from 0.001 to 1000, with commas between drives");
    parser.read(
        "RECALL", s.recall, [](const std::string& text) { return parse_number(text, 0, 1); }, "a share from 0 to 1");

    s.chunk_bytes = chunk_kb << 10;
    s.per_layer |= s.policy.per_layer;
    s.machine = parser.path("MACHINE");
    s.file = parser.path("FILE");
    s.device = parser.word("DEVICE");
    const std::string mirrors = parser.path("MIRRORS");
    for (std::string_view path : split(mirrors, kConventions.between_paths)) {
        if (!trim(path).empty()) s.mirrors.emplace_back(path);
    }
    if (s.mirrors.size() > Settings::kMaxMirrors)
        throw Error(format("ONEBIT_MOE_MIRRORS names more than the limit of %zu", Settings::kMaxMirrors));
    if (const char* measured = variables("PYMOE_DRIVE_RATE")) s.drive_rate = std::max(1.0, atof(measured));
    s.trace = parser.path("TRACE");
    const std::string stats = parser.word("STATS");
    s.print_stats = stats == "1";
    if (stats != "0" && stats != "1") s.stats_file = parser.path("STATS");
    return s;
}

}  // namespace moe
