#include "cluster/link.h"

#include <mutex>

namespace moe {

Link::Link(Environment& environment, std::unique_ptr<Connection> connection)
    : environment_(environment),
      connection_(std::move(connection)),
      exchanging_(environment),
      used_at_(environment.now_ns()) {
    connection_->set_patience(wire::kPatienceNs);
    pinger_ = environment.start_worker("moe-ping", [this] { return ping(); });
}

Link::~Link() {
    connection_->shut_down();
    pinger_.reset();
}

template <class Exchange>
bool Link::exclusively(Exchange exchange) {
    const std::lock_guard held(exchanging_);
    const bool done = !lost_ && exchange();
    used_at_ = environment_.now_ns();
    if (!done) {
        lost_ = true;
        connection_->shut_down();
    }
    return done;
}

bool Link::put(uint8_t command, std::string_view head, std::string_view body) {
    const std::string runs = command == wire::kSetTensor ? wire::as_runs(body) : "";
    if (!runs.empty()) std::tie(command, body) = std::pair(wire::kSetRuns, std::string_view(runs));
    const wire::Head start{command, head.size() + body.size()};
    return connection_->send(&start, sizeof start) && connection_->send(head.data(), head.size()) &&
           connection_->send(body.data(), body.size());
}

std::optional<uint64_t> Link::await_reply() {
    uint64_t size = wire::kBeat;
    while (size == wire::kBeat) {
        if (!connection_->receive(&size, sizeof size)) return {};
    }
    return size;
}

bool Link::send(uint8_t command, std::string_view head, std::string_view body) {
    return exclusively([&] { return put(command, head, body); });
}

bool Link::ask(uint8_t command, std::string_view head, std::string_view body, void* reply, size_t size) {
    return exclusively(
        [&] { return put(command, head, body) && await_reply() == size && connection_->receive(reply, size); });
}

bool Link::ask(uint8_t command, std::string_view head, std::string_view body, std::string& reply) {
    const bool answered = exclusively([&] {
        const std::optional<uint64_t> size = put(command, head, body) ? await_reply() : std::nullopt;
        if (!size || *size > wire::kLongestText) return false;
        reply.resize(*size);
        return connection_->receive(reply.data(), reply.size());
    });
    if (!answered) reply.clear();
    return answered;
}

bool Link::lost() {
    if (!lost_ && connection_->hung_up()) lost_ = true;
    return lost_;
}

uint64_t Link::ping() {
    const uint64_t idle_ns = minus(environment_.now_ns(), used_at_);
    if (idle_ns < wire::kBeatNs) return wire::kBeatNs - idle_ns;
    return ask(wire::kPing, {}, {}, nullptr, 0) ? wire::kBeatNs : Worker::kUntilWoken;
}

}  // namespace moe
