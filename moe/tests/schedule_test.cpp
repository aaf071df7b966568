// Who goes into each batch, on a toy server in virtual time, whose drive a test describes.
#include "tests/talk.h"

using namespace moe;
using namespace moe::test;

namespace {

using Asks = std::vector<std::shared_ptr<Ask>>;

FakeServer::Options options_for(ScheduleMode mode) {
    FakeServer::Options options{5, 0, kPlain, 0};
    options.schedule = mode;
    options.batch_tokens = 8192;
    return options;
}

double seconds(const Ask& ask) {
    return double(ask.times_ns.back() - ask.times_ns.front()) / kSecond;
}

double longest_silence(const Ask& ask) {
    uint64_t longest = 0;
    for (size_t i = 1; i < ask.times_ns.size(); ++i) longest = std::max(longest, ask.times_ns[i] - ask.times_ns[i - 1]);
    return double(longest) / kSecond;
}

struct Outcome {
    double seconds = 0, silence = 0;
    uint64_t solo_batches = 0, undrafted_batches = 0;
};

Outcome converse(FakeServer::Options options, int clients, std::function<uint64_t(const Step&)> reads_ns,
                 int tokens = 1200) {
    VirtualMachine machine;
    FakeServer server(machine, options);
    server.reads_ns = std::move(reads_ns);
    Asks asks;
    for (int i = 0; i < clients; ++i) asks.push_back(server.send({words(9, i), tokens}));
    finish(server, asks);
    Outcome outcome{0, 0, server.counters().solo_batches, server.counters().undrafted_batches};
    for (const auto& ask : asks) {
        REQUIRE(server.is_right(*ask));
        outcome.seconds = std::max(outcome.seconds, seconds(*ask));
        outcome.silence = std::max(outcome.silence, longest_silence(*ask));
    }
    return outcome;
}

// A token waits that long by itself, and that long in a shared batch.
auto drive(uint64_t alone_ms, uint64_t shared_ms) {
    return [=](const Step& step) {
        return (step.seats.size() > 1 ? shared_ms * step.seats.size() : alone_ms) * kMillisecond;
    };
}

// A reply is under way when a long prompt comes, and a short request follows that.
struct Interruption {
    Interruption(FakeServer::Options options, uint64_t token_us) : server(machine, paced(options, token_us)) {
        reply = server.send({words(9, 1), 400});
        prompt = server.send_later({words(8000, 2), 1}, 300 * kMillisecond);
        request = server.send_later({words(20, 3), 5}, 900 * kMillisecond);
        finish(server, {reply, prompt, request});
    }
    static FakeServer::Options paced(FakeServer::Options options, uint64_t token_us) {
        options.token_ns = token_us * kMicrosecond;
        return options;
    }

    VirtualMachine machine;
    FakeServer server;
    std::shared_ptr<Ask> reply, prompt, request;
};

// Returns a hash of its batches.
uint64_t play(VirtualMachine& machine, FakeServer& server, int seed, bool in_time) {
    std::minstd_rand random(seed + 1);
    Asks asks;
    for (int i = 0; i < 9; ++i) {
        const Ask ask{words(random() % 2 ? 2 + random() % 100 : 200 + random() % 900, i), int(1 + random() % 40)};
        const uint64_t delay_ns = random() % 100 * kMillisecond;
        asks.push_back(server.send_later(ask, in_time ? delay_ns : machine.draw(200) * kMillisecond));
    }
    finish(server, asks);
    server.idle(20 * kMillisecond);
    for (const auto& ask : asks) REQUIRE(server.is_right(*ask));
    return server.batches;
}

}  // namespace

TEST_CASE("replies get solos where shared batches read more, and none is silent for long") {
    for (const int clients : {2, 4}) {
        const Outcome solos = converse(options_for(ScheduleMode::Auto), clients, drive(16, 27));
        const double one_by_one = clients * converse(options_for(ScheduleMode::Batch), 1, drive(16, 27)).seconds;
        CHECK(one_by_one / converse(options_for(ScheduleMode::Batch), clients, drive(16, 27)).seconds < 0.7);
        CHECK(one_by_one / solos.seconds > 0.95);
        CHECK((solos.silence > 1 && solos.silence < 5));
    }
}

TEST_CASE("replies share their batches where that is faster") {
    CHECK(converse(options_for(ScheduleMode::Auto), 4, drive(0, 0)).solo_batches == 0);
    const auto against_batches = [](uint64_t token_us, uint64_t alone_ms, uint64_t shared_ms) {
        FakeServer::Options batching = options_for(ScheduleMode::Batch), choosing = options_for(ScheduleMode::Auto);
        batching.token_ns = choosing.token_ns = token_us * kMicrosecond;
        const Outcome tried = converse(choosing, 4, drive(alone_ms, shared_ms));
        CHECK(tried.solo_batches > 0);
        return converse(batching, 4, drive(alone_ms, shared_ms)).seconds / tried.seconds;
    };
    CHECK(against_batches(20, 120, 100) > 0.96);  // solos read more
    CHECK(against_batches(400, 5, 8) > 0.97);     // they read less, but not by what their compute costs
}

TEST_CASE("in solos, each reply gets its share, and a short one that comes later need not wait") {
    VirtualMachine machine;
    FakeServer server(machine, options_for(ScheduleMode::Auto));
    server.reads_ns = drive(16, 27);
    const Asks asks = {server.send({words(9, 1), 2000}), server.send({words(9, 2), 2000}),
                       server.send({words(9, 3), 2000})};
    const auto late = server.send_later({words(9, 4), 20}, 12 * kSecond);
    server.idle(60 * kSecond);
    CHECK((server.counters().solo_batches > 2000 && late->done && seconds(*late) < 2));
    for (const auto& ask : asks) CHECK(ask->answer.size() > 800);
}

TEST_CASE("a draft runs only while it saves time") {
    FakeServer::Options drafting = options_for(ScheduleMode::Auto);
    drafting.drafted = 1;
    const auto costing = [](uint64_t ms) {
        return [=](const Step& step) { return (step.drafts ? ms : 16) * kMillisecond; };
    };
    const double without = converse(options_for(ScheduleMode::Batch), 1, costing(16)).seconds;
    CHECK(without / converse(drafting, 1, costing(70)).seconds > 0.95);
    CHECK(without / converse(drafting, 1, costing(20)).seconds > 1.5);
    CHECK(converse(drafting, 1, drive(0, 0)).undrafted_batches == 0);

    SUBCASE("and comes back as soon as the drive is no longer the limit") {
        int batches = 0;
        drafting.token_ns = 200 * kMicrosecond;
        const auto cached_later = [&](const Step& step) { return ++batches < 200 ? costing(70)(step) : 0; };
        const uint64_t undrafted = converse(drafting, 1, cached_later).undrafted_batches;
        CHECK((undrafted > 150 && undrafted < 500));
    }
    SUBCASE("though misses come in bursts") {
        drafting.rejected = 2;
        for (int seed = 0; seed < rounds(10); ++seed) {
            const auto bursts = [&](double with_draft) {
                return [=, random = std::minstd_rand(seed + 1), tokens = 0, level = 1.0](const Step& step) mutable {
                    const int made = step.drafts && with_draft ? 2 : 1;
                    if ((tokens += made) % 10 < made) level = 0.4 + random() % 13 / 10.0;
                    return uint64_t(level * (made > 1 ? with_draft : 16) * kMillisecond);
                };
            };
            CHECK(converse(options_for(ScheduleMode::Batch), 1, bursts(0), 4000).seconds /
                      converse(drafting, 1, bursts(70), 4000).seconds >
                  0.95);
        }
    }
    SUBCASE("and comes back when the text changes") {
        int batches = 0;
        const auto cheaper_later = [&](const Step& step) { return costing(++batches < 200 ? 70 : 10)(step); };
        CHECK(8 * without / converse(drafting, 1, cheaper_later, 9600).seconds > 1.5);
    }
}

TEST_CASE("a long prompt steps aside for a reply and for a short request") {
    for (const uint64_t token_us : {800, 4000}) {
        const double alone = 8050 * token_us / 1e6;
        const Interruption aside(options_for(ScheduleMode::Auto), token_us);
        CHECK(longest_silence(*aside.reply) < std::max(2.0, alone / 5));
        CHECK(seconds(*aside.prompt) < 1.3 * alone);
        CHECK(aside.request->times_ns.back() < aside.prompt->times_ns.back());
        CHECK(longest_silence(*Interruption(options_for(ScheduleMode::Batch), token_us).reply) > alone);
    }
}

TEST_CASE("a context that cannot step aside says so once") {
    FakeServer::Options options = options_for(ScheduleMode::Auto);
    options.can_step_aside = false;
    const Interruption waiting(options, 800);
    CHECK((waiting.server.counters().asides == 0 && waiting.server.count_lines("cannot step aside") == 1));
}

TEST_CASE("a replay has the recording's batches, whenever its requests come") {
    uint64_t asides = 0;
    for (int seed = 0; seed < rounds(20); ++seed) {
        CAPTURE(seed);
        VirtualMachine machine(seed);
        FakeServer::Options recording = options_for(seed % 2 ? ScheduleMode::Always : ScheduleMode::Auto);
        recording.drafted = seed % 3;
        recording.kind = machine.draw(2) ? kPlain : kWithHead;
        recording.shared_cells = machine.draw(2) * 2000;
        FakeServer::Options replaying = recording;
        recording.record = replaying.replay = "/home/schedule";
        FakeServer first(machine, recording);
        const uint64_t recorded = play(machine, first, seed, true);
        FakeServer second(machine, replaying);
        CHECK(play(machine, second, seed, false) == recorded);
        CHECK(second.count_lines("replayed to its end") == 1);
        asides += second.counters().asides;
    }
    CHECK(asides > 0);
}

TEST_CASE("a recording that cannot be followed is named, and the server goes on") {
    VirtualMachine machine;
    FakeServer::Options options = options_for(ScheduleMode::Auto);
    options.replay = "/home/schedule";
    CHECK_THROWS_WITH(FakeServer(machine, options), doctest::Contains("ONEBIT_MOE_SCHEDULE_REPLAY"));
    machine.replace(options.replay, "pymoe schedule 3\n");
    CHECK_THROWS_WITH(FakeServer(machine, options), doctest::Contains("does not begin with"));

    for (const char* line : {"batch d-- 3:7", "back", "aside", "something else"}) {
        machine.replace(options.replay, format("pymoe schedule 1\r\n%s\r\n", line));
        FakeServer server(machine, options);
        CHECK(server.is_right(server.ask({words(300, 1)})));
        CHECK(server.count_lines("cannot be replayed past its line 2") == 1);
    }
    options.store_bytes = GiB;
    CHECK_THROWS_WITH(FakeServer(machine, options), doctest::Contains("PROMPT_STORE=0"));
}
