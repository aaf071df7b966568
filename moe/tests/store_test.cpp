// The prompt store, one fault at a time, in virtual time.
#include "platform/platform.h"
#include "tests/talk.h"

using namespace moe;
using namespace moe::test;

namespace {

constexpr uint64_t kTokenBytes = FakeSeat::kBytesPerToken + sizeof(uint64_t);

FakeServer::Options options_for(StateKind kind, uint64_t store_bytes = GiB) {
    return {1, 0, kind, store_bytes};
}

// Pushes whatever the one seat holds out, with too few tokens to be stored.
void side_request(FakeServer& server) {
    REQUIRE(server.is_right(server.ask({words(20, 999)})));
}

}  // namespace

TEST_CASE("two conversations that take turns on one seat lose nothing") {
    for (const StateKind kind : {kPlain, kWithHead, StateKind{false, true, 0}}) {
        StoreMachine host;
        FakeServer server(host.machine, options_for(kind));
        Talk talks[] = {{join(words(1500, 0), words(800, 1))}, {join(words(1500, 0), words(800, 2))}};
        for (int turn = 0; turn < 30; ++turn) CHECK(talks[turn % 2].turn(server) == 0);
        CHECK(server.store().counters().restored_tokens > 28 * 2300);
        CHECK(server.count_lines("") == 0);
        CHECK(host.machine.drive_calls_by_test == 0);
    }
}

TEST_CASE("a seat is saved again after a conversation that could not be") {
    StoreMachine host;
    FakeServer server(host.machine, options_for(kPlain, 2000 * kTokenBytes));
    int lines = 1;
    SUBCASE("it was not to be cached") {
        server.ask({words(600, 1), 4, false});
        server.idle(3 * kSecond);
        CHECK(host.stored_bytes() == 0);
        lines = 0;
    }
    SUBCASE("it was larger than the store, which keeps its start") {
        Talk large{words(3000, 1)};
        large.turn(server);
        side_request(server);
        CHECK(large.turn(server) < 1500);
        large.turn(server);
        lines = 2;
    }
    SUBCASE("its cells were moved") {
        server.ask({words(900, 1)});
        Ask moved{join(words(300, 1), words(500, 2)), 4, true, 0, true};
        CHECK(!server.is_right(server.ask(moved)));
        side_request(server);
        moved.shifts = false;
        const Ask again = server.ask(moved);
        CHECK((server.is_right(again) && again.reused == 300));
    }
    SUBCASE("its context was shifted") {
        const auto running = server.send({words(600, 1), 50});
        while (running->answer.size() < 9) server.step();
        server.forget_origin(0);
        while (!running->done) server.step();
    }
    Talk next{words(700, 3)};
    next.turn(server);
    side_request(server);
    CHECK(next.turn(server) == 0);
    CHECK(server.count_lines("is not saved whole") == lines);
    CHECK(server.count_lines("") == lines);
}

TEST_CASE("a passing error costs one request its prefix, and no file") {
    StoreMachine host;
    Talk talk{words(1000, 1)};
    {
        FakeServer first(host.machine, options_for(kWithHead));
        talk.turn(first);
    }
    const std::set<std::string> healthy = host.paths();
    FakeServer server(host.machine, options_for(kWithHead));
    SUBCASE("before the headers are known") {}
    SUBCASE("after") {
        server.ask({words(200, 1)});
        server.ask({join(words(1000, 1), words(9, 5))});
        side_request(server);
        server.idle(3 * kSecond);
    }
    int lines = 0;
    for (const auto& spoil : std::vector<std::function<void(Faults&)>>{[](Faults& drive) { drive.refuse_open = 100; },
                                                                       [](Faults& drive) { drive.fail = 100; },
                                                                       [](Faults& drive) { drive.stall = true; }}) {
        const Faults before = host.drive;
        spoil(host.drive);
        const auto hit = server.send(Talk(talk).next(20));
        while (hit->reused < 0) server.step();
        CHECK(hit->reused == 0);
        server.cancel(*hit);
        host.drive = before;
        host.machine.pass(2 * kSecond);
        server.forget_origin(0);
        side_request(server);
        CHECK(server.count_lines("for one request") == ++lines);
    }
    const std::set<std::string> left = host.paths();
    CHECK(std::includes(left.begin(), left.end(), healthy.begin(), healthy.end()));
    CHECK(talk.turn(server) == 0);
    CHECK(server.longest_hook_ns <= 101 * kMillisecond);
}

TEST_CASE("a write that fails is tried again, and a full disk costs one line") {
    StoreMachine host;
    FakeServer server(host.machine, options_for(kWithHead));
    Talk talk{words(600, 1)}, other{words(3000, 2)};
    talk.turn(server);
    host.drive.fail_write = 100;
    side_request(server);
    server.idle(kSecond);
    host.drive.fail_write = 0;
    server.idle(3 * kSecond);
    CHECK((talk.turn(server) == 0 && server.count_lines("") == 0));

    host.drive.fail_write = 100;
    for (int turn = 0; turn < 3; ++turn) other.turn(server), side_request(server), server.idle(5 * kSecond);
    other.turn(server);
    server.idle(5 * kSecond);
    CHECK((server.store().pending() == 0 && server.count_lines("No space left") == 1 && server.count_lines("") == 1));
    host.drive.fail_write = 0;
    side_request(server);
    CHECK(other.turn(server) == 0);
}

TEST_CASE("a full store writes what is new, and what it had to drop for that") {
    StoreMachine host;
    const uint64_t bound = 3900 * kTokenBytes;
    FakeServer server(host.machine, options_for(kPlain, bound));
    Talk main{words(3000, 0)};
    main.turn(server);
    for (int round = 0; round < 6; ++round) {
        server.idle(3 * kSecond);
        const uint64_t before = server.store().written_bytes();
        for (int agent = 1; agent <= 3; ++agent) server.ask({words(300, 10 * round + agent)});
        const int lost = main.turn(server, 30);
        server.idle(3 * kSecond);
        CHECK(lost <= int(main.history.size()) + 3 * 304 - 3900 + 256 + 64);
        CHECK(server.store().written_bytes() - before <= 1.02 * (3 * 304 + 34 + lost) * kTokenBytes);
        CHECK(host.stored_bytes() <= bound);
    }
    CHECK(server.count_lines("") == 0);
}

TEST_CASE("the bound drops what was used longest ago, from its end") {
    StoreMachine host;
    FakeServer server(host.machine, options_for(kPlain, 2000 * kTokenBytes));
    Talk kept{words(600, 0)}, old{words(1000, 1)}, last{words(700, 2)};
    for (Talk* talk : {&kept, &old, &kept, &last}) talk->turn(server), server.idle(2 * kSecond);
    CHECK(kept.turn(server) == 0);
    const int lost = old.turn(server);
    CHECK((lost > 0 && lost < 1000));
}

TEST_CASE("a slow save holds up only the request that needs its seat") {
    StoreMachine host;
    FakeServer::Options options = options_for(kPlain);
    options.seats = 2;
    options.token_ns = 200 * kMicrosecond;
    FakeServer server(host.machine, options);
    host.drive.write_ns = 2 * kSecond;
    const auto bystander = server.send({words(10, 7), 3000});
    Talk talk{words(2000, 1)};
    talk.turn(server);

    const uint64_t start = host.machine.now_ns();
    const size_t before = bystander->answer.size();
    side_request(server);
    const double seconds = double(host.machine.now_ns() - start) / kSecond;
    CHECK((seconds > 4 && (bystander->answer.size() - before) / seconds > 45));  // of 98 a second
    CHECK(server.store().pending() > 0);
    CHECK(talk.turn(server) == 0);
    CHECK((host.machine.now_ns() - start) / 1e9 < seconds + 0.5);  // from what is still queued
    CHECK(server.longest_hook_ns <= 120 * kMillisecond);
    CHECK(server.count_lines("") == 0);
}

TEST_CASE("a long prompt is saved beside its answer, so neither that nor the next turn waits") {
    for (const StateKind kind : {kPlain, kWithHead}) {
        const auto converse = [&](uint64_t store_bytes) {
            StoreMachine host;
            FakeServer::Options options = options_for(kind, store_bytes);
            options.token_ns = 200 * kMicrosecond;
            FakeServer server(host.machine, options);
            host.drive.write_ns = 30 * kMillisecond;
            Talk talk{words(6000, 1)};
            for (const auto& [added, generated] : {std::pair(1, 1), {1, 2000}, {400, 1}})
                talk.hear(server.ask(talk.next(added, generated)));
            return std::pair(double(host.machine.now_ns()), host.stored_bytes());
        };
        const auto [ns, stored] = converse(GiB);
        CHECK(ns < 1.03 * converse(0).first);
        CHECK(stored > 5500 * kTokenBytes);
    }
}

TEST_CASE("a save that is stalled is given up, with a line") {
    StoreMachine host;
    FakeServer server(host.machine, options_for(kPlain));
    host.drive.stall_writes = true;
    for (const uint64_t most_ns : {6 * kSecond, kSecond}) {
        server.ask({words(3000, int(most_ns))});
        const uint64_t start = host.machine.now_ns();
        side_request(server);
        CHECK(host.machine.now_ns() - start < most_ns);
    }
    CHECK(server.count_lines("the drive is too slow") == 2);
    server.stop();
    CHECK((server.count_lines("not saved in time") == 1 && host.machine.kept() == 1));
}

TEST_CASE("a store that is cleared under a conversation gets all of it again") {
    StoreMachine host;
    FakeServer server(host.machine, options_for(kWithHead));
    Talk talk{words(2000, 1)};
    talk.turn(server);
    server.idle(3 * kSecond);
    for (const std::string& path : host.paths()) host.machine.remove(path);
    talk.turn(server);
    side_request(server);
    CHECK(talk.turn(server) == 0);
}

TEST_CASE("what was stored under an inherited key is read, and not added to") {
    StoreMachine host;
    Talk talk{words(900, 1)};
    FakeServer::Options options;
    {
        FakeServer server(host.machine, options);
        talk.turn(server);
    }
    const std::set<std::string> inherited = host.paths();
    options.key = "with an owner";
    for (const bool inherits : {true, false}) {
        FakeServer server(host.machine, options);
        server.world.inherited_key = inherits ? "toy" : "";
        CHECK(talk.turn(server) == 0);
    }
    for (const std::string& path : host.paths()) CHECK(contains(path, "/toy/") == inherited.count(path));
}

TEST_CASE("a prompt that changes in its middle every day is recomputed whole only once") {
    StoreMachine host;
    std::vector<int> reused;
    for (int day = 0; day < 4; ++day) {
        FakeServer server(host.machine, {1, 0, kWithHead});
        const Ask reply =
            server.ask({join(join(words(2000, 0), {Tokens::value_type(60000 + day)}), words(500, 1)), 4, true, 2400});
        CHECK(server.is_right(reply));
        reused.push_back(reply.reused);
    }
    CHECK(reused == std::vector{0, 0, 1968, 1968});
}

TEST_CASE("fuzzed prompt files never change an answer") {
    for (int seed = 0; seed < rounds(60); ++seed) {
        CAPTURE(seed);
        StoreMachine host(seed);
        VirtualMachine& machine = host.machine;
        const FakeServer::Options options = options_for(seed % 2 ? kPlain : kWithHead);
        Talk talk{words(700, seed), 300};
        {
            FakeServer first(machine, options);
            talk.turn(first);
        }
        const std::set<std::string> paths = host.paths();
        const std::string path = *std::next(paths.begin(), machine.draw(paths.size()));
        std::string& content = machine.inode(path).content;
        const int kind = machine.draw(4);
        if (kind == 0) content[machine.draw(machine.draw(2) ? 72 : content.size())] ^= 1 << machine.draw(8);
        if (kind == 1)
            content.resize(machine.draw(2) ? machine.draw(content.size()) : content.size() + 1 + machine.draw(99));
        if (kind == 2)
            std::generate(content.begin() + 12, content.begin() + 72,
                          [&] { return machine.draw(3) ? 0 : machine.draw(256); });
        if (kind == 3) {  // with good checksums
            const size_t slash = path.rfind('/');
            PromptFile file = *PromptFile::named(path.substr(0, slash), path.substr(slash + 1));
            file.read_header(content.size(), [&](uint64_t) { return std::string_view(content); });
            const std::string payload = content.substr(file.header_bytes());
            const int32_t extremes[] = {-1, 0, 1, 255, 257, 1 << 24, INT32_MAX, INT32_MIN};
            if (machine.draw(2)) file.first = extremes[machine.draw(8)];
            if (machine.draw(3) == 0) file.kind = PromptFile::Kind(machine.draw(4));
            if (machine.draw(3) == 0) file.marks.resize(machine.draw(600));
            if (machine.draw(4) == 0) file.parent = machine.draw(2) ? 0 : file.id;
            machine.replace(file.path(), file.header() + payload);
        }
        FakeServer server(machine, options);
        talk.turn(server);
        CHECK(server.count_lines("") <= 1);
        side_request(server);
        CHECK(talk.turn(server) == 0);
    }
}

TEST_CASE("two servers share a real folder, on real threads") {
    const Folder folder;
    const auto serve = [&](int first) {
        FakeServer::Options options = options_for(kWithHead);
        options.root = folder.path() + "/prompts";
        options.token_ns = 0;
        FakeServer server(system_environment(), options);
        Talk talks[] = {{join(words(600, 0), words(500, first)), 600},
                        {join(words(600, 0), words(500, first + 1)), 600}};
        for (int turn = 0; turn < 16; ++turn) CHECK(talks[turn % 2].turn(server) == 0);
        CHECK(server.count_lines("") == 0);
    };
    std::thread other(serve, 10);
    serve(20);
    other.join();
}
