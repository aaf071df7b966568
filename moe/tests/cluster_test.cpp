// Both ends of a worker's connection, in virtual time.
#include "cluster/link.h"
#include "tests/fake_worker.h"
#include "tests/on_disk.h"

using namespace moe;
using namespace moe::test;

namespace {

std::string frame(uint8_t command, const std::string& bytes) {
    return std::string(wire::bytes_of(wire::Head{command, bytes.size()})) + bytes;
}

std::string message(const Json& json, char tensor = 0) {
    return frame(wire::kMessage, std::string{1, tensor} + text_of(json));
}

std::string set_at(uint64_t offset) {
    return "\1" + std::string(wire::bytes_of(wire::SetAt{0, offset}));
}

Json opening(FakeWorker& worker, const char* version = "1.0") {
    return {{"do", "open"}, {"version", version}, {"tensors", fingerprint(worker.machine, worker.files)}};
}

Json assignment(const FakeWorker& worker) {
    Json names = Json::array();
    for (const TensorEntry& tensor : worker.model.tensors) names.push_back(tensor.name);
    return {{"do", "assign"}, {"tensors", names}, {"top_k", 2}};
}

const Json kStart = {{"do", "start"}, {"kept_bytes", 0}};
const Json kBegin = {{"do", "begin"}, {"tokens", 4}, {"decode", false}, {"dry", false}, {"stage", {0, 1, 1, 4, 0, 4}}};

struct Server {
    explicit Server(FakeWorker& worker) : link(worker.machine, worker.connect()) {
        char here[4];
        REQUIRE(link.ask(wire::kHello, {}, {}, here, sizeof here));
        REQUIRE(ask(opening(worker)).at("blocks") == Json{1, 2});
    }

    // Null if the link is lost.
    Json ask(const Json& question, char tensor = 0) {
        std::string reply;
        return link.ask(wire::kMessage, std::string{1, tensor}, text_of(question), reply) ? parse_message(reply)
                                                                                          : Json();
    }

    Link link;
};

void send(Connection& connection, const std::string& bytes) {
    connection.send(bytes.data(), bytes.size());
}

}  // namespace

TEST_CASE("a worker loads its weights, takes a mask as runs and keeps tensors between stages") {
    FakeWorker worker;
    Server server(worker);
    CHECK(server.ask({{"do", "load"}}, 2).at("loaded") == true);
    CHECK(worker.device.tensors[1].second == worker.model.contents[0].substr(96, worker.model.tensors[0].bytes));
    CHECK(server.ask(assignment(worker)).empty());
    CHECK(server.ask(kStart).at("bank_of_layer").size() == 2);
    CHECK(server.ask(kBegin).empty());

    const std::string mask = std::string(40 * KiB, 'a') + std::string(16 * KiB, 'b');
    server.link.send(wire::kSetTensor, set_at(8), mask);
    CHECK(worker.shared->bytes[1].size() < 100);
    CHECK(server.ask({{"do", "keep"}, {"place", 5}}, 1).empty());
    server.link.send(wire::kSetTensor, set_at(9), "other");
    CHECK(server.ask({{"do", "restore"}, {"place", 5}}, 1).empty());
    CHECK(worker.device.tensors[0].second.substr(8, mask.size()) == mask);
    CHECK(server.ask({{"do", "restore"}, {"place", 5}}, 1).contains("error"));

    int kept = 0;
    while (server.ask({{"do", "keep"}, {"place", kept}}, 1).empty()) REQUIRE(++kept < 1000);
    CHECK(unpack_report(server.ask({{"do", "end"}, {"report", true}}).at("report")).slots == 8);
}

TEST_CASE("an idle server and a busy worker keep each other") {
    FakeWorker worker;
    Server server(worker);
    worker.machine.pass(100 * kSecond);
    server.link.send(FakeDevice::kCompute, "\x64");
    CHECK(server.ask(assignment(worker)).is_object());
    CHECK((worker.machine.now_ns() > 200 * kSecond && !server.link.lost() && !worker.refusal));
}

TEST_CASE("each end gives up one that has gone silent, in or between batches") {
    for (const bool in_batch : {false, true}) {
        FakeWorker worker;
        Server server(worker);
        for (const Json& each : {assignment(worker), kStart, in_batch ? kBegin : kStart})
            REQUIRE(!server.ask(each).contains("error"));
        worker.shared->cut = true;
        worker.machine.pass(wire::kPatienceNs - kSecond);
        CHECK((!server.link.lost() && !worker.refusal));
        worker.machine.pass(3 * kSecond);
        CHECK((server.link.lost() && server.ask(kStart).is_null()));
        CHECK((worker.refusal == "it has gone silent" && worker.device.batches_open == 0));
    }
}

TEST_CASE("a stranger holds a worker only briefly") {
    FakeWorker worker;
    const std::unique_ptr<Connection> stranger = worker.connect();
    const uint64_t start = worker.machine.now_ns();
    std::string chatter;
    uint64_t most_ns = Host::kStrangerStayNs;
    SUBCASE("without a word") {
        most_ns = Host::kStrangerPatienceNs;
    }
    SUBCASE("after its greeting") {
        send(*stranger, frame(wire::kHello, "")), most_ns = Host::kStrangerPatienceNs;
    }
    SUBCASE("with pings") {
        send(*stranger, frame(wire::kHello, "")), chatter = frame(wire::kPing, "");
    }
    SUBCASE("with another version") {
        send(*stranger, frame(wire::kHello, "")), chatter = message(opening(worker, "0.9"));
    }
    SUBCASE("a byte at a time") {
        send(*stranger, frame(wire::kHello, "") + std::string(wire::bytes_of(wire::Head{wire::kMessage, MiB})));
        chatter = " ";
    }
    for (; !worker.refusal && worker.machine.now_ns() < start + 100 * kSecond; worker.machine.pass(kSecond))
        send(*stranger, chatter);
    CHECK(worker.left_at_ns - start <= most_ns + kSecond);
    CHECK(worker.refusal != "");
}

TEST_CASE("a length is refused before its bytes are awaited") {
    for (const uint8_t command :
         {wire::kMessage, wire::kPing, wire::kForgetGraphs, wire::kSetTensor, wire::kSetRuns, FakeDevice::kCompute}) {
        FakeWorker worker;
        const std::unique_ptr<Connection> peer = worker.connect();
        send(*peer, frame(wire::kHello, "") + message(opening(worker)));
        send(*peer, std::string(wire::bytes_of(wire::Head{command, (uint64_t(12) << 40) + 10})) + set_at(0));
        worker.machine.pass(kSecond);
        CHECK((worker.refusal == "a message has an impossible size" ||
               worker.refusal == "a message runs past its tensor"));
    }
    FakeWorker worker;
    worker.thread.reset();
    Link link(worker.machine, worker.connect());
    worker.shared->bytes[0] = wire::bytes_of(wire::kLongestText + 1);
    std::string reply;
    const uint64_t start = worker.machine.now_ns();
    CHECK((!link.ask(wire::kMessage, {}, {}, reply) && link.lost() && reply.capacity() < KiB));
    CHECK(worker.machine.now_ns() == start);
}

TEST_CASE("fuzzed messages end no more than the connection") {
    const Json odd[] = {-1,    0,  1,      3,       INT32_MAX, INT64_MIN,     UINT64_MAX,
                        1e300, "", "open", nullptr, true,      Json::array(), Json::object()};
    std::map<std::string, int> endings;
    for (int seed = 0; seed < rounds(150); ++seed) {
        CAPTURE(seed);
        FakeWorker worker(seed);
        VirtualMachine& machine = worker.machine;
        const Json router = {
            {"do", "router"}, {"block", 1}, {"names", RouterNames{worker.model.tensors[0].name, "", "", "", "", ""}}};
        std::vector<std::pair<Json, char>> script = {{opening(worker), 0},
                                                     {assignment(worker), 0},
                                                     {{{"do", "load"}}, 2},
                                                     {router, 0},
                                                     {kStart, 0},
                                                     {kBegin, 0},
                                                     {{{"do", "keep"}, {"place", 1}}, 1},
                                                     {{{"do", "restore"}, {"place", 1}}, 1},
                                                     {{{"do", "end"}, {"report", true}}, 0},
                                                     {kBegin, 0}};
        for (int changes = machine.draw(4); changes > 0; --changes) {
            auto& [json, tensor] = script[machine.draw(script.size())];
            Json* place = &json;
            while (place->is_structured() && !place->empty() && (place == &json || machine.draw(4)))
                place = &*std::next(place->begin(), machine.draw(place->size()));
            *place = odd[machine.draw(std::size(odd))];
            if (machine.draw(6) == 0) tensor = char(machine.draw(4));
            if (machine.draw(6) == 0)
                std::swap(script[machine.draw(script.size())], script[machine.draw(script.size())]);
        }
        std::string bytes = frame(wire::kHello, "");
        for (const auto& [json, tensor] : script) bytes += message(json, tensor);
        const size_t binary = bytes.size();
        bytes += frame(wire::kSetRuns, set_at(16) + wire::as_runs(std::string(32 * KiB, 'x'))) +
                 frame(wire::kSetTensor, set_at(64 * KiB - 4) + "four");
        const size_t binary_size = bytes.size() - binary;
        if (machine.draw(8) == 0) bytes += frame(wire::kMessage, std::string{1, 0} + std::string(100000, '['));
        for (int flips = machine.draw(3); flips > 0; --flips) {
            const size_t at = machine.draw(3) ? binary + machine.draw(binary_size) : machine.draw(bytes.size());
            bytes[at] ^= 1 << machine.draw(8);
        }
        const std::unique_ptr<Connection> peer = worker.connect();
        send(*peer, bytes);
        for (int seconds = 0; !worker.refusal; machine.pass(kSecond)) REQUIRE(++seconds < 300);
        machine.pass(kSecond);
        REQUIRE(worker.device.batches_open == 0);
        ++endings[*worker.refusal];
    }
    CHECK((endings["it has gone silent"] > 10 && endings.size() >= 5));
}

TEST_CASE("pings and beats never fall into a message, on real threads") {
    auto ends = connected_pair();
    Environment& environment = system_environment();
    VirtualMachine unused;
    const ToyModel model(2, 8, 2, 1120);
    const ModelFiles none;
    FakeDevice device(unused, model);
    std::thread worker([&, connection = std::move(ends.second)] {
        Session session({environment, none, "1.0", [] { return false; }}, device, device);
        CHECK(Host(environment, *connection, device, session, [](const std::string&) {}).serve() == "");
    });
    {
        Link link(environment, std::move(ends.first));
        char here[4];
        CHECK(link.ask(wire::kHello, {}, {}, here, sizeof here));
        const auto chat = [&] {
            const Json open = {{"do", "open"}, {"version", "1.0"}, {"tensors", Json::array()}};
            std::string reply;
            for (int i = 0; i < 200; ++i) CHECK(link.ask(wire::kMessage, std::string{1, 0}, text_of(open), reply));
        };
        environment.sleep_until(environment.now_ns() + wire::kBeatNs - 2 * kMillisecond);
        std::thread other(chat);
        chat();
        other.join();
    }
    worker.join();
}
