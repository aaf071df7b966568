// Conversations for a FakeServer.
#pragma once

#include "tests/fake_server.h"
#include "tests/support.h"
#include "tests/virtual_machine.h"

namespace moe::test {

// All begin with the same token, as real prompts do.
inline Tokens words(int count, int seed) {
    std::minstd_rand random(seed + 1);
    Tokens tokens{1};
    while (int(tokens.size()) < count) tokens.push_back(2 + random() % 50000);
    return tokens;
}

inline Tokens join(Tokens a, const Tokens& b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

inline void finish(FakeServer& server, const std::vector<std::shared_ptr<Ask>>& asks) {
    for (const auto& ask : asks) {
        for (int steps = 0; !ask->done; server.step()) REQUIRE(++steps < 100000);
    }
}

struct Talk {
    Tokens history;
    int user_at = 0;
    int known = 0;  // what the server has computed of it

    Ask next(int added, int generate = 4) {
        return {join(history, words(added, int(history.size() + history.back()))), generate, true, user_at};
    }
    void hear(const Ask& reply) {
        history = join(reply.prompt, reply.answer);
        known = int(history.size()) - 1;
    }
    // Returns the tokens that the server had computed before, and computed again.
    int turn(FakeServer& server, int added = 20) {
        const Ask reply = server.ask(next(added));
        REQUIRE(server.is_right(reply));
        const int lost = std::max(0, known - reply.reused);
        hear(reply);
        return lost;
    }
};

struct StoreMachine {
    explicit StoreMachine(uint32_t seed = 0) : machine(seed, 512) {
        machine.workers_block = true;
        drive.gb_per_s = 1;
    }

    uint64_t stored_bytes() const {
        uint64_t bytes = 0;
        for (const auto& [path, inode] : machine.inodes()) bytes += inode->content.size();
        return bytes;
    }
    std::set<std::string> paths() const {
        std::set<std::string> all;
        for (const auto& entry : machine.inodes()) all.insert(entry.first);
        return all;
    }

    VirtualMachine machine;
    Faults& drive = machine.faults("/home");
};

constexpr StateKind kPlain = {true, false, 0}, kWithHead = {true, true, 0};

}  // namespace moe::test
