// Requests that share one context, and all of the conversations' code in the seeded simulation.
#include "tests/talk.h"

using namespace moe;
using namespace moe::test;

namespace {

using Totals = std::map<std::string, int>;

FakeServer::Options draw_options(VirtualMachine& machine) {
    FakeServer::Options options{int(1 + machine.draw(4))};
    options.shared_cells = machine.draw(3) ? 2600 + machine.draw(3000) : 0;
    options.kind = machine.draw(2) ? kPlain : StateKind{machine.draw(4) > 0, true, 0};
    options.store_bytes = machine.draw(3) ? GiB : machine.draw(4) ? (40 + machine.draw(200)) * KiB : 0;
    options.queue_bytes = machine.draw(2) ? 32 * KiB : MiB;
    options.schedule = std::array{ScheduleMode::Batch, ScheduleMode::Auto, ScheduleMode::Always}[machine.draw(3)];
    options.drafted = machine.draw(3) ? 0 : 2;
    return options;
}

// Several clients talk at once, hang up, and see the server restart. Returns a hash of all that happened.
uint64_t run_day(int seed, Totals& totals) {
    StoreMachine host(seed);
    VirtualMachine& machine = host.machine;
    const FakeServer::Options options = draw_options(machine);
    const bool faulty = machine.draw(2), keeps_all = !faulty && options.store_bytes == GiB;
    if (!faulty && machine.draw(2)) host.drive.write_ns = machine.draw(200 * kMillisecond);

    struct Client {
        Talk talk;
        std::shared_ptr<Ask> ask = nullptr;
        bool exposed = false;  // it has hung up, or was not to be cached, so the server owes it nothing
    };
    std::vector<Client> clients;
    const int system = machine.draw(2) ? 1 : 300 + machine.draw(400);
    for (int i = 2 + machine.draw(4); i > 0; --i)
        clients.push_back({{join(words(system, 0), words(300 + machine.draw(700), seed * 8 + i)), system}});

    auto server = std::make_unique<FakeServer>(machine, options);
    const auto count = [&] {
        for (const char* line : {"tokens parked", "could not be parked", "for one request", "until this passes",
                                 "larger than the store", "too slow"})
            totals[line] += server->count_lines(line);
        totals["retries"] += server->retries, totals["purges"] += server->purges;
        totals["asides"] += int(server->counters().asides), totals["solos"] += int(server->counters().solo_batches);
        totals["restored"] += options.store_bytes ? int(server->store().counters().restored_tokens) : 0;
        REQUIRE(server->count_lines("damaged") == 0);
        REQUIRE(server->longest_hook_ns <= 150 * kMillisecond);
    };
    uint64_t history = 0;
    for (int answered = 0, steps = 0; answered < 16; server->step()) {
        REQUIRE(++steps < 400000);
        server->world.parking_fails = [&] { return machine.draw(2) == 0; };
        if (faulty && machine.draw(60) == 0) {
            Faults& drive = host.drive;
            for (int* chance : {&drive.refuse_open, &drive.fail, &drive.fail_write})
                *chance = machine.draw(4) ? 0 : 10 + machine.draw(120);
            drive.stall = machine.draw(8) == 0, drive.stall_writes = machine.draw(3) == 0;
            drive.write_ns = machine.draw(4) ? 0 : machine.draw(2000) * kMillisecond;
        }
        Client& client = clients[machine.draw(clients.size())];
        if (!client.ask && machine.draw(4) == 0) {
            Ask ask = client.talk.next(1 + machine.draw(30), 1 + machine.draw(machine.draw(4) ? 8 : 120));
            if (ask.prompt.size() + ask.generate > 2400) ask.prompt = words(400, steps), client.exposed = true;
            client.exposed |= !(ask.cached = machine.draw(12) > 0);
            ask.kind = machine.draw(6) == 0;
            client.ask = server->send_later(std::move(ask), machine.draw(2) * machine.draw(30) * kMillisecond);
        } else if (client.ask && client.ask->done) {
            const Ask reply = *std::exchange(client.ask, nullptr);
            INFO(reply.error);
            REQUIRE(server->is_right(reply));
            if (keeps_all && !client.exposed) REQUIRE(reply.reused >= client.talk.known);
            client.talk.hear(reply);
            client.exposed = !reply.cached;
            history = mix(history, machine.now_ns() + reply.reused);
            ++answered;
        } else if (client.ask && machine.draw(150) == 0) {
            server->cancel(*std::exchange(client.ask, nullptr));
            client.exposed = true;
        }
        const auto quiet = [](const Client& each) { return !each.ask; };
        if (std::all_of(clients.begin(), clients.end(), quiet) && machine.draw(6) == 0) {
            server->idle(machine.draw(3000) * kMillisecond);
            if (machine.draw(3) || faulty || host.drive.write_ns) continue;
            count();
            server.reset();
            server = std::make_unique<FakeServer>(machine, options);
        }
        if (options.store_bytes) REQUIRE(host.stored_bytes() <= options.store_bytes);
    }
    count();
    REQUIRE(machine.drive_calls_by_test == 0);
    return history;
}

}  // namespace

TEST_CASE("a parked request finishes beside a small one that inherits a full seat") {
    for (const int generate : {420, 500, 600}) {
        VirtualMachine machine;
        FakeServer server(machine, {2, 1024, kPlain, 0});
        const std::vector asks = {server.send({words(300, 1), generate}), server.send({words(300, 2), generate}),
                                  server.send({words(10, 3), 40})};
        finish(server, asks);
        for (const auto& ask : asks) CHECK(server.is_right(*ask));
        CHECK(server.count_lines("tokens parked") >= 1);
    }
}

TEST_CASE("a long prompt finishes while another request has yet to drop what it inherited") {
    VirtualMachine machine;
    FakeServer server(machine, {2, 2048, kPlain, 0});
    finish(server, {server.send({words(10, 1)}), server.send({words(1500, 2), 8})});
    const std::vector asks = {server.send({words(1800, 3)}), server.send({words(10, 4)})};
    finish(server, asks);
    CHECK((server.is_right(*asks[0]) && server.is_right(*asks[1])));
}

TEST_CASE("a request that cannot be parked is computed again, and one bad read of a parked one is tried again") {
    for (const int failing_call : {0, 1}) {
        VirtualMachine machine;
        FakeServer server(machine, {2, 1024, kPlain, 0});
        server.world.parking_fails = [&, calls = 0]() mutable { return calls++ == failing_call; };
        const std::vector asks = {server.send({words(300, 1), 420}), server.send({words(300, 2), 420})};
        finish(server, asks);
        CHECK((server.is_right(*asks[0]) && server.is_right(*asks[1])));
        CHECK(server.count_lines("could not be parked: the disk is full") == !failing_call);
    }
}

TEST_CASE("a request ends while others keep coming, whatever its kind of work and its seat") {
    for (const bool same_kind : {false, true}) {
        VirtualMachine machine;
        FakeServer server(machine, {3, 0, kPlain, 0});
        // Each of the others is a long reply, or a prompt that fills a batch.
        auto other = [&, count = 0]() mutable {
            return server.send({words(same_kind ? 2048 : 10, ++count), same_kind ? 1 : 300});
        };
        std::vector others = {other(), other()};
        server.step();
        Ask last{words(1500, 0), 20};
        last.kind = !same_kind;
        const std::shared_ptr<Ask> sent = server.send(last);
        for (int steps = 0; !sent->done; server.step()) {
            REQUIRE(++steps < 100);
            for (auto& each : others) each = each->done ? other() : each;
        }
        CHECK(server.is_right(*sent));
    }
}

TEST_CASE("a request that is sent twice is computed once") {
    VirtualMachine machine;
    FakeServer server(machine, {2, 0, kPlain, 0});
    const std::vector asks = {server.send({words(2000, 1), 30}), server.send({words(2000, 1), 30})};
    finish(server, asks);
    CHECK((server.is_right(*asks[1]) && asks[1]->reused == 1999));
}

TEST_CASE("every answer is right and no conversation is lost, whatever the clients and the drive do") {
    const int first = variable("MOE_SEED", 0), count = variable("MOE_SCHEDULES", getenv("MOE_SEED") ? 1 : rounds(60));
    Totals totals;
    for (int seed = first; seed < first + count; ++seed) {
        CAPTURE(seed);
        run_day(seed, totals);
    }
    for (const auto& total : totals) {
        CAPTURE(total.first);
        CHECK((count < 60 || total.second > 0));
    }
}

TEST_CASE("a day of conversations replays exactly") {
    Totals totals;
    for (int seed = 0; seed < 3; ++seed) CHECK(run_day(seed, totals) == run_day(seed, totals));
    CHECK(run_day(0, totals) != run_day(1, totals));
}
