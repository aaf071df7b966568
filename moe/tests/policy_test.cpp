#include <map>

#include "lab/simulate.h"
#include "tests/support.h"

using namespace moe;
using namespace moe::test;

namespace {

// One layer, one expert a token: the letters are the experts.
Trace letters(const std::string& uses) {
    std::string text;
    for (char use : uses) text += format("1\t0\tD\t%d\n", use - 'a');
    return parse_trace(text);
}

int misses(const Trace& trace, const char* policy, int slots) {
    return int(simulate(trace, *find_policy(policy), {slots}).misses);
}

Trace random_trace(std::mt19937& random, int tokens, int layers, int experts) {
    std::string text;
    for (int token = 0; token < tokens; ++token) {
        const char phase = token + 1 < tokens && random() % 4 == 0 ? 'P' : 'D';
        for (int layer = 0; layer < layers; ++layer) {
            const int first = random() % experts, second = (first + 1 + random() % (experts - 1)) % experts;
            text += format("%d\t%d\t%c\t%d,%d\n", token, layer, phase, first, second);
        }
    }
    return parse_trace(text);
}

// The fewest decode misses over every choice of what to keep.
int brute_force(const Trace& trace, int slots) {
    std::map<uint32_t, int> best = {{0, 0}};
    for (const Trace::Line& line : trace.lines) {
        uint32_t needed = 0;
        for (uint32_t i = 0; i < line.route.count; ++i)
            needed |= 1u << (line.layer * trace.experts + trace.ids[line.route.first + i]);
        std::map<uint32_t, int> next;
        for (const auto& [held, cost] : best) {
            const int total = cost + (line.prompt ? 0 : __builtin_popcount(needed & ~held));
            for (uint32_t kept = held;; kept = (kept - 1) & held) {
                if (__builtin_popcount(kept | needed) <= slots) {
                    int& entry = next.try_emplace(kept | needed, total).first->second;
                    entry = std::min(entry, total);
                }
                if (kept == 0) break;
            }
        }
        best = next;
    }
    return std::min_element(best.begin(), best.end(), [](auto a, auto b) { return a.second < b.second; })->second;
}

}  // namespace

TEST_CASE("worked cases") {
    CHECK(misses(letters("abcabc"), "g-lru", 2) == 6);  // a loop one longer than the cache
    CHECK(misses(letters("abcabc"), "opt", 2) == 4);    // c evicts b, and later b evicts a
    CHECK(misses(letters("aabca"), "lru", 2) == 4);     // c evicts a
    CHECK(misses(letters("aabca"), "lfu", 2) == 3);     // c evicts b, which was used once
    CHECK(misses(letters("aabcda"), "slru", 2) == 4);   // a is protected, and the scan stays on probation
    CHECK(misses(letters("abbacb"), "lru2", 2) == 3);   // a's last but one use is older than b's
    CHECK(misses(letters("abbacb"), "g-lru", 2) == 4);
    CHECK(misses(letters("aabcda"), "arc", 2) == 4);        // the scan never leaves the list of those seen once
    CHECK(misses(letters("aabcba"), "arc", 2) == 5);        // b's ghost grows that list, at a's expense
    CHECK(misses(letters("aabcda"), "w-tinylfu", 2) == 4);  // neither b nor c is used enough to displace a
    const Trace shift = letters(std::string(64, 'a') + [] {
        std::string pairs;
        for (int i = 0; i < 40; ++i) pairs += "bc";
        return pairs;
    }());
    CHECK(misses(shift, "lfu", 2) == 81);   // a's old count holds its slot throughout
    CHECK(misses(shift, "g-lfu", 2) < 70);  // halved, it is overtaken
}

TEST_CASE("a split budget cannot lend a layer another's slots") {
    std::string text;
    for (int token = 0; token < 9; ++token) text += format("%d\t0\tD\t0\n%d\t1\tD\t%d\n", token, token, token % 3);
    CHECK(misses(parse_trace(text), "g-lru", 4) == 4);
    CHECK(misses(parse_trace(text), "lru", 4) == 10);
}

TEST_CASE("opt equals brute force, and bounds every policy") {
    for (int seed = 0; seed < rounds(40); ++seed) {
        std::mt19937 random(seed);
        const Trace trace = random_trace(random, 9, 2, 4);
        const int slots = 4 + seed % 3, bound = misses(trace, "opt", slots);
        CAPTURE(seed);
        CHECK(bound == brute_force(trace, slots));
        for (const PolicyKind& kind : kPolicyKinds) {
            CHECK(misses(trace, kind.name, slots) >= bound);
            CHECK(misses(trace, kind.name, 1) >= bound);  // fewer slots than one token needs
        }
    }
}

TEST_CASE("the default learns a loop that defeats LRU") {
    std::string loop;
    for (int i = 0; i < 100; ++i) loop += "abcdefghijkl";
    CHECK(misses(letters(loop), "g-lru", 8) == 1200);
    CHECK(misses(letters(loop), "default", 8) < 1.5 * misses(letters(loop), "opt", 8));
}

TEST_CASE("the default gives up the slots of a layer that no longer runs") {
    std::string text;
    for (int token = 0; token < 400; ++token) {
        for (int layer = 0; layer < (token < 20 ? 3 : 2); ++layer)
            text += format("%d\t%d\tD\t%d\n", token, layer, layer == 2 ? 0 : token % 4);
    }
    CHECK(misses(parse_trace(text), "default", 8) < 30);
}

TEST_CASE("a speculative step reads the union of its tokens' experts once") {
    const Outcome outcome = simulate(letters("abababab"), *find_policy("g-lru"), {1, 0, 4, 4});
    CHECK(outcome.used == 4);
    CHECK(outcome.tokens == 8);
}
